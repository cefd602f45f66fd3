# ALOHA: two arms of six joints and a gripper, with whichever cameras the dataset has.
id: 41
views: {last: [wrist, hand, gripper]}
state:
  - {name: state, column: observation.state, aliases: [state], width: 14}
action:
  - {name: action, column: action, aliases: [actions], width: 14}
