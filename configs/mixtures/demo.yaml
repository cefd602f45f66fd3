# What `cotrain demo` trains on. It renders these datasets beside its copy of this file.
# The example model reads a prompt as a bag of words, so the robots' long built-in prompts are replaced.
datasets:
  - path: data/one_arm
    embodiment: {extends: oxe_droid, layout: grid, prompt: "{instruction}"}
    weight: 6
  - path: data/two_arms
    embodiment: &two_arms {extends: yam, prompt: "{instruction}"}
    weight: 11
  - {path: data/human, embodiment: mecka_hands}
  - path: data/lapa
    embodiment: mecka_hands
    instance: lapa
    annotations: [{column: lapa_action, files: "labels/lapa/{stem}.npy"}]
  - path: data/dream
    embodiment: *two_arms
    instance: dream
    tiled: true
    annotations: [{files: "labels/dream/{stem}.npz"}]
tokenizer: ./tokenizer
text: {length: 32}
batch_size: 16
window: {blocks: 2, block_steps: 4, frame_stride: 2}
video: {height: 48, width: 64}
