# RoboMIND's AgileX, Tien Kung and simulated robots, whose RGB frames were handed to OpenCV.
has: [observations/rgb_images]
folders: "*h5_agilex*|*h5_tienkung*|*h5_sim*"
path: "{task}/success_episodes/{split}/{recording}/data/{name}.hdf5"
fps_hint: " (converters of RoboMIND assume anything from 10 to 30)"
cameras: observations/rgb_images/{camera}
encoded_colours: bgr
raw_sizes: [[720, 1280], [480, 640]]
state:
  joint_position: [puppet/joint_position, franka/joint_position]
  joint_position_left: puppet/joint_position_left
  joint_position_right: puppet/joint_position_right
  end_effector: [puppet/end_effector, franka/end_effector]
  end_effector_left: puppet/end_effector_left
  end_effector_right: puppet/end_effector_right
action:
  joint_position: master/joint_position
  joint_position_left: master/joint_position_left
  joint_position_right: master/joint_position_right
  end_effector: master/end_effector
texts:
  instruction:
    - file:  # in the robot's folder, the benchmark's, or the release's
        - ../../../../../RoboMIND_v1_2_instr.csv
        - ../../../../../../RoboMIND_v1_2_instr.csv
        - ../../../../../../../RoboMIND_v1_2_instr.csv
        - ../../../../../../../static/RoboMIND_v1_2_instr.csv
      record: {task: "{task}"}
      key: instruction
    - {array: language_raw}
    - {name: "{task}"}
