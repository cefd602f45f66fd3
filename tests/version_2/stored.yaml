datasets:
  - {path: short, validation_episodes: [2]}
tokenizer: ../version_1/processor
batch_size: 4
window: {blocks: 2, block_steps: 6}
video: {height: 48, width: 64, crop: 1}
precomputed: {latents: latents}
