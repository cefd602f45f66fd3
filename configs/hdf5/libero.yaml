# LIBERO's own files. Its recorder saves each observation after the row's action, so the next row's follows it.
family: libero_replayed
has_attributes: [problem_info]
columns:
  state: {arrays: [obs/ee_states, obs/gripper_states]}
  actions: {arrays: actions, ahead: 1}
