# Isaac Lab's humanoid tasks and Isaac Lab-Arena, whose actions are targets for poses or joints.
family: isaac_lab
has: [actions, obs/robot_joint_pos]
action:
  action: actions
