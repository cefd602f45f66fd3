# Cosmos 3's pretraining actions for DROID: the change of the observed pose from frame to frame, in the tool's frame
# with OpenCV's axes, and then the gripper's command. They are left unnormalised, as its own trainer takes them.
datasets:
  - path: "${DATA}/droid"
    embodiment:
      extends: oxe_droid_ee
      layout: one_above_two
      views:
        - {name: wrist_image_left, aliases: [wrist_left]}
        - {name: exterior_image_1_left, aliases: [exterior_1_left]}
        - {name: exterior_image_2_left, aliases: [exterior_2_left]}
      prompt: "{instruction}"
      steps:
        - {step: gripper_fraction, parts: [left_gripper], closed: 1, open: 0}
        - {step: change_frame, pose: left, tool: [[0, -1, 0], [1, 0, 0], [0, 0, 1]]}
        - step: relative_action
          parts: [left_position, left_rotation]
          frame: {left_position: left_rotation}
          to: previous
        - {step: rotation, parts: [left_rotation], to: rotation_6d_columns}
      normalize: none
max_action_dim: 10
max_state_dim: 10
window: {blocks: 1, block_steps: 16, frame_stride: 1, rate: 15, short: drop}
video: {height: 540, width: 640, crop: 1, augment: false}
text: {lowercase: false}
tokenizer: null
extras: [fps]
