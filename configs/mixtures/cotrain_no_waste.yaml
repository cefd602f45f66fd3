# cotrain.yaml, with no black tile and no doubled pixel: three views in a row, each at 176×320. No checkpoint of
# DreamZero knows these canvases, so the prompts are worded anew.
datasets:
  - {path: "${DATA}/droid", embodiment: {extends: oxe_droid, name: oxe_droid, layout: row, prompt: null}, weight: 4}
  - {path: "${DATA}/agibot/*", embodiment: {extends: agibot, name: agibot, layout: row, prompt: null}, weight: 3}
  - path: "${DATA}/human"
    embodiment: mecka_hands
    schedule: {0: 2, 2_000_000: 0}
    video: &view {height: 176, width: 320}
  - {path: "${DATA}/human_lapa", embodiment: mecka_hands, instance: lapa, weight: 0.5, video: *view}
  - path: "${DATA}/yam_dream"
    embodiment: {extends: yam, name: yam, layout: row, prompt: null}
    instance: dream
    weight: 0.5
video: {height: 176, width: 960}
batching: by_shape
global_batch_size: 32
language_dropout_prob: 0.1
validation: {fraction: 0.01}
