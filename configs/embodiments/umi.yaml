# UMI: one hand-held gripper with a camera. It records no action, so that is the next pose, in the tool's frame.
id: 55
layout: single
views: [camera0_rgb]
prompt: >-
  A single view video shows that a robot {instruction}
state:
  - &pose {name: left, aliases: [[robot0_eef_pos, robot0_eef_rot_axis_angle]], pose: axis_angle}
  - &gripper {name: left_gripper, column: robot0_gripper_width}
action:
  - {<<: *pose, ahead: 1}
  - {<<: *gripper, ahead: 1}
steps:
  - {step: relative_action, parts: [left_position, left_rotation], frame: {left_position: left_rotation}}
  - {step: rotation, parts: [left_rotation], to: rotation_6d_columns}
normalize:
  state: &modes {left_rotation: none, left_gripper: min_max}
  action: *modes
