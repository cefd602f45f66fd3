# DROID by its end effector, in the base's frame. The action is the pose a step later, and the gripper's command.
# A single arm takes the left one's places. The gripper is 1 when open.
extends: oxe_droid
id: 53
state:
  - &pose
    name: left
    pose: fixed_angles_xyz
    aliases: [cartesian_position, {column: observation.state, slice: [0, 6], column_width: 14}]
  - name: left_gripper
    width: 1
    aliases: [gripper_position, {column: observation.state, slice: [6, 7], column_width: 14}]
action:
  - {<<: *pose, ahead: 1}
  - name: left_gripper
    width: 1
    aliases: [gripper_position, action_dict.gripper_position, {column: action, slice: [12, 13], column_width: 28}]
steps:
  - {step: gripper_fraction, parts: [left_gripper], closed: 1, open: 0}
  - {step: rotation, parts: [left_rotation], to: rotation_6d_columns}
normalize:
  full_reach: true
  state: &modes {left_rotation: none, left_gripper: min_max}
  action: *modes
