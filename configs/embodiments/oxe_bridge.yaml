# BridgeData V2: a WidowX arm, seen from outside. The columns are those of its authors' RLDS release, and the aliases
# those of Open X-Embodiment's older one. Only image_0 is shown, as the other cameras are black in many episodes.
id: 50
layout: single
views:
  - {name: image_0, aliases: [image], exterior: true}
prompt: >-
  A single view video shows that a robot {instruction}
state:
  - {name: position, column: observation.state, slice: [0, 3]}
  - {name: orientation, column: observation.state, slice: [3, 6], rotation: euler_angles_rpy}
  - name: gripper  # LeRobot copies have a column of padding before it
    width: 1
    aliases: [{column: observation.state, slice: [7, 8], column_width: 8}, {column: observation.state, slice: [6, 7]}]
# The gripper is 1 when open and 0 when closed.
action:
  - {name: position, column: action, slice: [0, 3], aliases: [action.world_vector], width: 3, absolute: false}
  - {name: orientation, column: action, slice: [3, 6], aliases: [action.rotation_delta], width: 3, absolute: false}
  - {name: gripper, column: action, slice: [6, 7], aliases: [action.open_gripper], width: 1}
