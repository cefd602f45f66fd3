# Isaac Lab's recorder and its Mimic: robomimic's layout, with each task's own names for what is observed.
family: robomimic
has: [actions, obs/joint_pos]
step_seconds: [{attribute: env_args, key: sim_args.dt}, {attribute: env_args, key: sim_args.decimation}]
control: {attribute: env_args, key: env_name}  # such as Isaac-Stack-Cube-Franka-IK-Rel-v0
ignore: [next_obs/*, initial_state/*, obs/datagen_info/*]
cameras_hint: Record it again in a task that has cameras, such as a Visuomotor one, with --enable_cameras.
state:
  joint_position: [obs/joint_pos, obs/robot_joint_pos]
  eef_position: obs/eef_pos
  eef_orientation: obs/eef_quat  # whether w comes first depends on the version
  gripper: obs/gripper_pos
