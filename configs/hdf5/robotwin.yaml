# RoboTwin 2: data/episodeN.hdf5, beside instructions/episodeN.json.
has: [observation, joint_action/vector]
cameras: observation/{camera}/rgb
encoded_colours: bgr  # the recorder hands RGB to OpenCV, which expects BGR
columns:
  action: {arrays: joint_action/vector, ahead: 1}  # the action is the next row's joints
state:
  state: joint_action/vector
action:
  action: action
texts:
  instruction: {file: "../instructions/{stem}.json", key: seen}
