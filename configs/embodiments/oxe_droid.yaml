# DROID: a Franka arm with two exterior cameras and one on the wrist.
id: 17
layout: wrist_wide
views:
  - {name: exterior_image_1_left, aliases: [exterior_1_left], exterior: true}
  - {name: exterior_image_2_left, aliases: [exterior_2_left], exterior: true}
  - {name: wrist_image_left, aliases: [wrist_left]}
prompt: >-
  A multi-view video shows that a robot {instruction} The video is split into three views: The top view shows the
  camera view from the robot's wrist, the bottom-left view shows the camera view from the left exterior camera,
  and the bottom-right view shows the camera view from the right exterior camera. During training, one of the two
  bottom exterior views may be a black screen (dropped view). The robot {instruction}
instructions:
  - {name: language.language_instruction, aliases: [language_instruction, task_index]}
  - {name: language.language_instruction_2, aliases: [language_instruction_2], optional: true}
  - {name: language.language_instruction_3, aliases: [language_instruction_3], optional: true}
# The slices are for copies without modality.json, which converting to LeRobot v3.0 leaves behind.
state:
  - name: joint_position
    width: 7
    aliases: [{column: observation.state, slice: [7, 14], column_width: 14}]
  - name: gripper_position
    width: 1
    aliases: [{column: observation.state, slice: [6, 7], column_width: 14}]
# In the RLDS release the column `action` is a Cartesian position, and the joints are in `action_dict`.
action:
  - name: joint_position
    width: 7
    aliases: [action_dict.joint_position, {column: action, slice: [14, 21], column_width: 28}]
  - name: gripper_position
    width: 1
    aliases: [action_dict.gripper_position, {column: action, slice: [12, 13], column_width: 28}]
steps:
  - {step: relative_action, parts: [joint_position]}
