version: 1
name: painted
layout: side_by_side
views: [front, {name: side, exterior: true}]
state:
  - {name: counters, column: observation.state, slice: [0, 2]}
  - {name: waves, column: observation.state, slice: [2, 4]}
action:
  - {name: counters, column: action, slice: [0, 2]}
  - {name: waves, column: action, slice: [2, 4]}
steps:
  - {step: relative_action, parts: [counters], dims: [0]}
normalize: {default: min_max, action: {waves: mean_std}}
