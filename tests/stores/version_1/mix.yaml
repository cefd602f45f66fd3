window:
  blocks: 2
  block_steps: 6
  frame_stride: 3
video:
  height: 48
  width: 64
  crop: 1
  augment: true
num_workers: 0
batch_size: 4
tokenizer: ./tokenizer
datasets:
- arm
precomputed:
  text: text
  latents: latents
