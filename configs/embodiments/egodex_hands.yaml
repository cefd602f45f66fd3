# EgoDex: both wrists and the fingertips, in the frame of the head's camera. The action is where they are a step later.
# It is 48 wide, so a recipe needs `max_action_dim: 48` or more.
id: 52
layout: single
views: [head]
prompt: >-
  A single view video shows that a human {instruction}
state:
  - {name: camera, column: transforms/camera, pose: matrix}
  - &left
    {name: left, column: transforms/leftHand, pose: matrix,
     valid: {confidences/leftHand: &seen {min: 0.5}}}
  - &left_thumb
    {name: left_thumb, column: transforms/leftThumbTip, pose: position,
     valid: {confidences/leftThumbTip: *seen}}
  - &left_index
    {name: left_index, column: transforms/leftIndexFingerTip, pose: position,
     valid: {confidences/leftIndexFingerTip: *seen}}
  - &left_middle
    {name: left_middle, column: transforms/leftMiddleFingerTip, pose: position,
     valid: {confidences/leftMiddleFingerTip: *seen}}
  - &left_ring
    {name: left_ring, column: transforms/leftRingFingerTip, pose: position,
     valid: {confidences/leftRingFingerTip: *seen}}
  - &left_little
    {name: left_little, column: transforms/leftLittleFingerTip, pose: position,
     valid: {confidences/leftLittleFingerTip: *seen}}
  - &right
    {name: right, column: transforms/rightHand, pose: matrix,
     valid: {confidences/rightHand: *seen}}
  - &right_thumb
    {name: right_thumb, column: transforms/rightThumbTip, pose: position,
     valid: {confidences/rightThumbTip: *seen}}
  - &right_index
    {name: right_index, column: transforms/rightIndexFingerTip, pose: position,
     valid: {confidences/rightIndexFingerTip: *seen}}
  - &right_middle
    {name: right_middle, column: transforms/rightMiddleFingerTip, pose: position,
     valid: {confidences/rightMiddleFingerTip: *seen}}
  - &right_ring
    {name: right_ring, column: transforms/rightRingFingerTip, pose: position,
     valid: {confidences/rightRingFingerTip: *seen}}
  - &right_little
    {name: right_little, column: transforms/rightLittleFingerTip, pose: position,
     valid: {confidences/rightLittleFingerTip: *seen}}
action:
  - {<<: *left, ahead: 1}
  - {<<: *left_thumb, ahead: 1}
  - {<<: *left_index, ahead: 1}
  - {<<: *left_middle, ahead: 1}
  - {<<: *left_ring, ahead: 1}
  - {<<: *left_little, ahead: 1}
  - {<<: *right, ahead: 1}
  - {<<: *right_thumb, ahead: 1}
  - {<<: *right_index, ahead: 1}
  - {<<: *right_middle, ahead: 1}
  - {<<: *right_ring, ahead: 1}
  - {<<: *right_little, ahead: 1}
steps:
  - step: change_frame
    pose: [left, left_thumb, left_index, left_middle, left_ring, left_little,
           right, right_thumb, right_index, right_middle, right_ring, right_little]
    into: camera
  - {step: drop_state, parts: [camera_position, camera_rotation]}
  - {step: rotation, parts: [left_rotation, right_rotation], to: rotation_6d_columns}
normalize:
  state: &rotations {left_rotation: none, right_rotation: none}
  action: *rotations
