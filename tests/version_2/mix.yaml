version: 1
datasets:
  - {path: "${PAINTED}", name: painted, embodiment: ../version_1/robot.yaml, validation_episodes: [1], weight: 2}
  - {path: "${PAINTED}", name: inferred, schedule: {0: 1, 2000: 3}}
tokenizer: ../version_1/processor
global_batch_size: 6
window: {blocks: 2, block_steps: 6}
video: {height: 24, width: 64, crop: 1}
sampling: {windows_per_visit: 4, lanes: 12, tile_steps: 48}
visit_memory_mb: 64
num_workers: 0
