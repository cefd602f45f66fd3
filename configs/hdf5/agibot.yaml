# AgiBot World, unpacked: proprio_stats/, observations/ and task_info/. The parts are those of the embodiment `agibot`.
has: [state/joint/position, action]
only_below: proprio_stats
robot_type: agibot
path: "proprio_stats/{task}/{episode}/proprio_stats.h5"
fps: {value: 30}
videos:
  head: &video "../../../observations/{task}/{episode}/videos/{camera}_color.mp4"
  hand_left: *video
  hand_right: *video
  hand_left_fisheye: *video
  hand_right_fisheye: *video
  head_center_fisheye: *video
  head_left_fisheye: *video
  head_right_fisheye: *video
  back_left_fisheye: *video
  back_right_fisheye: *video
ignore: action/*/index
sparse:
  action/*: index
  action/end/*: ../joint/index  # its own is often empty
columns:  # a gripper's position is in millimetres, and its command from 0 for open to 1 for closed
  state/effector/closure: {arrays: state/effector/position, from_range: [35, 120]}
  action/effector/closure: {arrays: action/effector/position, from_range: [35, 120]}
state:
  left_arm_joint_position: {column: state/joint/position, slice: [0, 7]}
  right_arm_joint_position: {column: state/joint/position, slice: [7, 14]}
  left_effector_position:  # a gripper, or a hand of six joints
    - {column: state/effector/closure, slice: [0, 1], column_width: 2}
    - {column: state/effector/position, slice: [0, 1], column_width: 2}
    - {column: state/effector/position, slice: [0, 6], column_width: 12}
  right_effector_position:
    - {column: state/effector/closure, slice: [1, 2], column_width: 2}
    - {column: state/effector/position, slice: [1, 2], column_width: 2}
    - {column: state/effector/position, slice: [6, 12], column_width: 12}
  head_position: state/head/position
  waist_position: state/waist/position
action:
  left_arm_joint_position: {column: action/joint/position, slice: [0, 7]}
  right_arm_joint_position: {column: action/joint/position, slice: [7, 14]}
  left_effector_position:
    - {column: action/effector/closure, slice: [0, 1], column_width: 2}
    - {column: action/effector/position, slice: [0, 1], column_width: 2}
    - {column: action/effector/position, slice: [0, 6], column_width: 12}
  right_effector_position:
    - {column: action/effector/closure, slice: [1, 2], column_width: 2}
    - {column: action/effector/position, slice: [1, 2], column_width: 2}
    - {column: action/effector/position, slice: [6, 12], column_width: 12}
  head_position: action/head/position
  waist_position: action/waist/position
  robot_velocity: {column: action/robot/velocity, column_width: 2, absolute: false}
texts:
  action_text:
    - file: &tasks "../../../task_info/task_{task}.json"
      record: &episode {episode_id: "{episode}"}
      key: label_info.action_config
      spans: &spans {start: start_frame, stop: end_frame, text: action_text}
    - {file: *tasks, record: *episode, key: lable_info.action_config, spans: *spans}  # as some releases spell it
    - &task_name {file: *tasks, record: *episode, key: task_name}  # for rows that no step covers
  task_name: *task_name
