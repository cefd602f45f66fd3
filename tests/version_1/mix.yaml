version: 1
datasets:
  - {path: "${PAINTED}", name: painted, embodiment: robot.yaml, exclude_episodes: episodes.yaml, weight: 2}
  - {path: "${PAINTED}", name: inferred, schedule: {0: 1, 2000: 3}}
tokenizer: ./processor
global_batch_size: 6
window: {blocks: 2, block_steps: 6}
video: {height: 24, width: 64, crop: 1}
