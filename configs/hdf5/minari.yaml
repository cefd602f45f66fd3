# Minari: main_data.hdf5. The names below `observations` are each environment's own.
has: [observations, actions, terminations]
episodes: episode_{episode}
length_from: actions
final_observation: true
ignore: infos/*
action:
  action: actions
