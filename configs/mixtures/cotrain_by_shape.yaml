# cotrain.yaml, with single views at the size of one robot camera. The robots keep the canvases that DreamZero's
# checkpoints know.
datasets:
  - {path: "${DATA}/droid", embodiment: oxe_droid, weight: 4}
  - {path: "${DATA}/agibot/*", embodiment: agibot, weight: 3}
  - path: "${DATA}/human"
    embodiment: mecka_hands
    schedule: {0: 2, 2_000_000: 0}
    video: &view {height: 176, width: 320}
  - {path: "${DATA}/human_lapa", embodiment: mecka_hands, instance: lapa, weight: 0.5, video: *view}
  - {path: "${DATA}/yam_dream", embodiment: yam, instance: dream, weight: 0.5}
batching: by_shape
global_batch_size: 32
language_dropout_prob: 0.1
validation: {fraction: 0.01}
