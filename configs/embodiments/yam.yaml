# YAM: two six-joint arms.
id: 32
layout: grid
views:
  - {name: top_camera-images-rgb, aliases: [top_camera, top]}
  - {name: left_camera-images-rgb, aliases: [left_camera, left]}
  - {name: right_camera-images-rgb, aliases: [right_camera, right]}
prompt: >-
  A multi-view video shows that a robot {instruction} The video is split into four views: The top-left view shows
  the top camera, the top-right view shows the right camera, the bottom-left view shows the left camera, and the
  bottom-right view is a black screen. The robot {instruction}
# The slices are for copies without modality.json, which converting to LeRobot v3.0 leaves behind.
state:
  - name: left_joint_pos
    width: 6
    aliases: [joint_pos_obs_left, {column: observation.state, slice: [34, 40], column_width: 46}]
  - name: left_gripper_pos
    width: 1
    aliases: [gripper_pos_obs_left, {column: observation.state, slice: [32, 33], column_width: 46}]
  - name: right_joint_pos
    width: 6
    aliases: [joint_pos_obs_right, {column: observation.state, slice: [40, 46], column_width: 46}]
  - name: right_gripper_pos
    width: 1
    aliases: [gripper_pos_obs_right, {column: observation.state, slice: [33, 34], column_width: 46}]
action:
  - name: left_joint_pos
    width: 6
    aliases: [joint_pos_action_left, {column: action, slice: [34, 40], column_width: 46}]
  - name: left_gripper_pos
    width: 1
    aliases: [gripper_pos_action_left, {column: action, slice: [32, 33], column_width: 46}]
  - name: right_joint_pos
    width: 6
    aliases: [joint_pos_action_right, {column: action, slice: [40, 46], column_width: 46}]
  - name: right_gripper_pos
    width: 1
    aliases: [gripper_pos_action_right, {column: action, slice: [33, 34], column_width: 46}]
steps:
  - {step: relative_action, parts: [left_joint_pos, left_gripper_pos, right_joint_pos, right_gripper_pos]}
