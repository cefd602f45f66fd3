# SO-101: five joints and a gripper, with whichever cameras the dataset has.
id: 40
views: {last: [wrist, hand, gripper]}
state:
  - {name: state, column: observation.state, aliases: [state], width: 6}
action:
  - {name: action, column: action, aliases: [actions], width: 6}
