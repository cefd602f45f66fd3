# EgoDex: human hands. TASK/N.hdf5 holds the poses, and TASK/N.mp4 the pictures.
has: [transforms]
path: "{split}/{task}/{episode}.hdf5"
length_from: transforms/*
ignore: camera/intrinsic
fps: {value: 30}
videos:
  head: "{stem}.mp4"
texts:
  instruction:
    - {attribute: llm_description2, when: {which_llm_description: "2"}}  # the first is then the reverse task
    - {attribute: llm_description}
    - {attribute: description}
# Some files have no confidences. Their wrists and fingertips then count as seen.
fill:
  confidences/leftHand: 1
  confidences/leftThumbTip: 1
  confidences/leftIndexFingerTip: 1
  confidences/leftMiddleFingerTip: 1
  confidences/leftRingFingerTip: 1
  confidences/leftLittleFingerTip: 1
  confidences/rightHand: 1
  confidences/rightThumbTip: 1
  confidences/rightIndexFingerTip: 1
  confidences/rightMiddleFingerTip: 1
  confidences/rightRingFingerTip: 1
  confidences/rightLittleFingerTip: 1
