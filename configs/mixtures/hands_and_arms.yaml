# Human hands and two robots in one action space: 25 places an arm.
datasets:
  - {path: "${DATA}/egodex", embodiment: egodex_hands, rate: 15, weight: 2}
  - {path: "${DATA}/droid", embodiment: oxe_droid_ee, weight: 2}
  - {path: "${DATA}/bridge_dataset", embodiment: oxe_bridge_ee, fps: 5}
max_action_dim: 50
action_space: &places
  left_position: 0
  left_rotation: 3
  left_gripper: 9
  left_thumb_position: 10
  left_index_position: 13
  left_middle_position: 16
  left_ring_position: 19
  left_little_position: 22
  right_position: 25
  right_rotation: 28
  right_gripper: 34
  right_thumb_position: 35
  right_index_position: 38
  right_middle_position: 41
  right_ring_position: 44
  right_little_position: 47
state_space: *places
window: {min_blocks: 1}
