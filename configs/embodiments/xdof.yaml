# DreamZero ships an id and a prompt for xdof, but no parts: these are YAM's.
extends: yam
id: 22
prompt: >-
  A multi-view video shows that a robot {instruction} The video is split into four views: The top-left view shows
  the camera view from the robot's head, the top-right view shows the camera view from the right hand, the
  bottom-left view shows the camera view from the left hand, and the bottom-right view is a black screen (inactive
  view). The robot {instruction}
