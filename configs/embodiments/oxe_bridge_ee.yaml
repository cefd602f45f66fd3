# Bridge by its end effector, in the base's frame. The action is the pose a step later, and the gripper's command.
# A single arm takes the left one's places. The gripper is 1 when open.
extends: oxe_bridge
id: 54
state:
  - &pose {name: left, column: observation.state, slice: [0, 6], pose: fixed_angles_xyz}
  - name: left_gripper
    width: 1
    aliases: [{column: observation.state, slice: [7, 8], column_width: 8}, {column: observation.state, slice: [6, 7]}]
action:
  - {<<: *pose, ahead: 1}
  - {name: left_gripper, column: action, slice: [6, 7], aliases: [action.open_gripper], width: 1}
steps:
  - {step: rotation, parts: [left_rotation], to: rotation_6d_columns}
normalize:
  full_reach: true
  state: &modes {left_rotation: none, left_gripper: min_max}
  action: *modes
