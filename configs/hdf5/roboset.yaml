# RoboSet: many trials in one file.
has: [data/qp_arm, data/ctrl_arm]
episodes: Trial{episode}
length_from: data/ctrl_arm
fps_hint: " (RoboSet's teleoperated trials are said to have 5)"
cameras: data/rgb_{camera}
state:
  joint_position: data/qp_arm
  gripper: data/qp_ee
action:
  joint_position: data/ctrl_arm
  gripper: data/ctrl_ee
