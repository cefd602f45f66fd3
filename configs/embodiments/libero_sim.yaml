# LIBERO, seen from outside. Copies stored upside down need `rotate: 180` on the view.
id: 33
layout: single
views:
  - {name: image, aliases: [agentview_image, agentview, front], exterior: true}
prompt: >-
  A single view video shows that a robot {instruction}
state:
  - {name: state, column: observation.state, aliases: [state], width: 8}
action:
  - {name: action, column: action, aliases: [actions], width: 7, absolute: false}
