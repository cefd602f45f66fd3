# Fourier GR-1, a humanoid: both arms, both hands and the waist.
id: 24
layout: single
views:
  - {name: ego_view, aliases: [ego_view_freq20]}
prompt: >-
  A single view video shows that a human {instruction}
# The slices are for copies without modality.json, which converting to LeRobot v3.0 leaves behind.
state:
  - name: left_arm
    width: 7
    aliases: [{column: observation.state, slice: [0, 7], column_width: 44}]
  - name: right_arm
    width: 7
    aliases: [{column: observation.state, slice: [22, 29], column_width: 44}]
  - name: left_hand
    width: 6
    aliases: [{column: observation.state, slice: [7, 13], column_width: 44}]
  - name: right_hand
    width: 6
    aliases: [{column: observation.state, slice: [29, 35], column_width: 44}]
  - name: waist
    width: 3
    aliases: [{column: observation.state, slice: [41, 44], column_width: 44}]
action:
  - name: left_arm
    width: 7
    aliases: [{column: action, slice: [0, 7], column_width: 44}]
  - name: right_arm
    width: 7
    aliases: [{column: action, slice: [22, 29], column_width: 44}]
  - name: left_hand
    width: 6
    aliases: [{column: action, slice: [7, 13], column_width: 44}]
  - name: right_hand
    width: 6
    aliases: [{column: action, slice: [29, 35], column_width: 44}]
  - name: waist
    width: 3
    aliases: [{column: action, slice: [41, 44], column_width: 44}]
