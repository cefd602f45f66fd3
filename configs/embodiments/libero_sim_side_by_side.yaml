# LIBERO with its wrist camera beside the outside one, and a prompt worded to match.
extends: libero_sim
layout: side_by_side
views:
  - {name: image, aliases: [agentview_image, agentview, front], label: outside camera, exterior: true}
  - {name: wrist_image, aliases: [image2, eye_in_hand_image, eye_in_hand, wrist], label: wrist camera}
prompt: null
