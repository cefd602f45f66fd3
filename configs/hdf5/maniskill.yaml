# ManiSkill: many trajectories in one file, beside a JSON file of the same name.
has: [actions, obs/agent/qpos]
episodes: traj_{episode}
length_from: actions
final_observation: true
ignore: env_states/*
fps_hint: " (ManiSkill's tasks run at 20 unless their control_freq was changed)"
control: [{file: "{stem}.json", key: env_info.env_kwargs.control_mode}, {name: "{stem}"}]
success: success
cameras: ["obs/sensor_data/{camera}/rgb", "obs/image/{camera}/rgb"]
cameras_hint: Replay the trajectories with `--obs-mode rgb --save-traj`, and give the new file.
state:
  joint_position: obs/agent/qpos
action:
  action: {column: actions, absolute: false}
