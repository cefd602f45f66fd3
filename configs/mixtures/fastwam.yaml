# FastWAM's samples for RoboTwin, with the statistics that its own code wrote. Its trainer looks up `prompt`.
datasets:
  - path: "${DATA}/robotwin"
    embodiment:
      name: robotwin
      layout: one_above_two
      views: [cam_high, cam_left_wrist, cam_right_wrist]
      prompt: "A video recorded from a robot's point of view executing the following instruction: {instruction}"
      instructions: [task_index]
      state: [{name: state, column: observation.state}]
      action: [{name: action, column: action}]
      normalize: z_score
statistics: {file: "${DATA}/dataset_stats.json"}
max_action_dim: 14
max_state_dim: 14
window: {blocks: 1, block_steps: 32, frame_stride: 4, min_blocks: 0}
video: {height: 384, width: 320, crop: 1, augment: false}
text: {length: 128, lowercase: false, strings: true}
