# robomimic, MimicGen and RoboCasa: many demonstrations in one file.
has: [actions]
episodes: data/demo_{episode}
masks: mask
length_from: actions
ignore: next_obs/*
fps: {attribute: env_args, key: env_kwargs.control_freq}
control:
  - {attribute: env_args, key: env_kwargs.controller_configs.body_parts.right.input_type}
  - {attribute: env_args, key: env_kwargs.controller_configs.body_parts.right.control_delta}
  - {attribute: env_args, key: env_kwargs.controller_configs.control_delta}
cameras: ["obs/{camera}_image", "obs/{camera}", "camera_obs/{camera}"]
cameras_hint: >-
  A raw recording holds only the simulator's states. Render it first, with robomimic's dataset_states_to_obs.py.
state:
  eef_position: obs/robot0_eef_pos
  eef_orientation: {column: obs/robot0_eef_quat, rotation: quaternion_xyzw}
  gripper: obs/robot0_gripper_qpos
  second_eef_position: obs/robot1_eef_pos
  second_eef_orientation: {column: obs/robot1_eef_quat, rotation: quaternion_xyzw}
  second_gripper: obs/robot1_gripper_qpos
action:
  action: {column: actions, absolute: false}
texts:
  instruction: [{attribute: ep_meta, key: lang}, {attribute: language_instruction}, {attribute: instruction}]
