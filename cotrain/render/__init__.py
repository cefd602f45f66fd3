"""From decoded frames to a canvas. Nothing here knows a robot."""
