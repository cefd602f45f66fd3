# DROID alone, at the sizes that DreamZero's 14B model takes. For the 5B model, set video.height to 320.
datasets:
  - {path: "${DATA}/droid", embodiment: oxe_droid}
batch_size: 1
validation: {fraction: 0.01}
