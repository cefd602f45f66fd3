# RoboMIND 2.0. Each stream's `_align` group has a row for each frame.
has: [camera_observations/color_images, camera_color_channel]
path: "{task}/success_episodes/{recording}/data/{name}.hdf5"
fps_hint: " (RoboMIND 2.0's robots run at anything from 7 to 100)"
cameras: camera_observations/color_images/{camera}
opencv_colours: camera_color_channel/{camera}
ignore: "*_raw/*"
state:
  left_arm_position: puppet/arm_left_position_align/data
  left_effector_position: puppet/end_effector_left_position_align/data
  right_arm_position: puppet/arm_right_position_align/data
  right_effector_position: puppet/end_effector_right_position_align/data
action:
  left_arm_position: master/arm_left_position_align/data
  left_effector_position: master/end_effector_left_position_align/data
  right_arm_position: master/arm_right_position_align/data
  right_effector_position: master/end_effector_right_position_align/data
texts:
  instruction:
    - {attribute: metadata/language_instruction}
    - {array: metadata/language_instruction}
    - {name: "{task}"}
