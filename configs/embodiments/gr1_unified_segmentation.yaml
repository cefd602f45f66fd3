# GR-1 with a target in place of an action: the column's last three numbers are the target (two) and its mask.
extends: gr1_unified
id: 14
instance: segmentation
action:
  - {name: target, column: action}
normalize:
  action: {target: none}
