# ACT, ALOHA and Mobile ALOHA: episode_N.hdf5, with raw pictures or JPEGs padded with zeros.
has: [observations/qpos, observations/images]
path: "{split}/{name}.hdf5"  # OpenVLA-OFT makes train and val
robot_type: aloha
fps_hint: " (ALOHA's own recorder runs at 50, and rigs built on it differ)"
cameras: observations/images/{camera}
encoded_colours: bgr  # the recorder hands RGB to OpenCV, which expects BGR
ignore: compress_len  # its rows follow an order of cameras that the file does not keep
state:
  state: observations/qpos
action:
  action: action
  base_action: {column: base_action, absolute: false}
