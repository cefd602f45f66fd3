"""From a description's shot to its images, in this process or in workers. Nothing here knows a robot."""
