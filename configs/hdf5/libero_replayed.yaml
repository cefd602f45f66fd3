# Copies of LIBERO that were rendered again. They have no attributes, and save each observation before its row's action.
# The layout is robomimic's, with a file for each task.
family: robomimic
has: [actions, obs/agentview_rgb]
path: ["{room}_SCENE{scene}_{task}_demo.hdf5", "{task}_demo.hdf5"]
fps: [{attribute: env_args, key: env_kwargs.control_freq}, {value: 20}]
cameras: obs/{camera}_rgb
bottom_up: {unless: {macros_image_convention: opencv}}
columns:
  state: {arrays: [obs/ee_states, obs/gripper_states]}  # as in its RLDS and LeRobot copies
state:
  state: state
texts:
  instruction:
    - {attribute: problem_info, key: language_instruction}
    - {name: "{task}"}
