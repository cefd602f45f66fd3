# AgiBot: two arms, a head and a waist on a wheeled base.
id: 26
layout: grid
views:
  - {name: top_head, aliases: [head]}
  - hand_left
  - hand_right
prompt: >-
  A multi-view video shows that a robot {instruction} The video is split into four views: The top-left view shows
  the camera view from the robot's head, the top-right view shows the camera view from the right hand, the
  bottom-left view shows the camera view from the left hand, and the bottom-right view is a black screen (inactive
  view). The robot {instruction}
# The slices are for copies without modality.json, which converting to LeRobot v3.0 leaves behind.
state:
  - name: left_arm_joint_position
    width: 7
    aliases: [{column: observation.state, slice: [0, 7], column_width: 20}]
  - name: right_arm_joint_position
    width: 7
    aliases: [{column: observation.state, slice: [7, 14], column_width: 20}]
  - name: left_effector_position
    width: 1
    aliases: [{column: observation.state, slice: [14, 15], column_width: 20}]
  - name: right_effector_position
    width: 1
    aliases: [{column: observation.state, slice: [15, 16], column_width: 20}]
  - name: head_position
    width: 2
    aliases: [{column: observation.state, slice: [16, 18], column_width: 20}]
  - name: waist_position
    width: 2
    aliases: [[waist_pitch, waist_lift], {column: observation.state, slice: [18, 20], column_width: 20}]
action:
  - name: left_arm_joint_position
    width: 7
    aliases: [{column: action, slice: [0, 7], column_width: 22}]
  - name: right_arm_joint_position
    width: 7
    aliases: [{column: action, slice: [7, 14], column_width: 22}]
  - name: left_effector_position
    width: 1
    aliases: [{column: action, slice: [14, 15], column_width: 22}]
  - name: right_effector_position
    width: 1
    aliases: [{column: action, slice: [15, 16], column_width: 22}]
  - name: head_position
    width: 2
    aliases: [{column: action, slice: [16, 18], column_width: 22}]
  - name: waist_position
    width: 2
    aliases: [[waist_pitch, waist_lift], {column: action, slice: [18, 20], column_width: 22}]
  - name: robot_velocity
    width: 2
    absolute: false
    aliases: [{column: action, slice: [20, 22], column_width: 22}]
steps:
  - step: relative_action
    parts:
      - left_arm_joint_position
      - right_arm_joint_position
      - left_effector_position
      - right_effector_position
      - head_position
      - waist_position
