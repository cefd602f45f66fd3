# XPolicyLab's trajectories, which RoboDojo and later versions of RoboTwin write.
has: [vision, state, data_format_version]
fps: {array: additional_info/frequency}
cameras: vision/{camera}/colors
encoded_colours: bgr  # its older encoder hands RGB to OpenCV, which expects BGR
rgb_marker: XPL-RGB1  # its newer one does not, and says so
ignore: [vision/*/shape]
state:
  left_arm_joint_position: state/left_arm_joint_states
  left_effector_position: state/left_ee_joint_states
  right_arm_joint_position: state/right_arm_joint_states
  right_effector_position: state/right_ee_joint_states
  arm_joint_position: state/arm_joint_states
  effector_position: state/ee_joint_states
action:
  left_arm_joint_position: action/left_arm_joint_states
  left_effector_position: action/left_ee_joint_states
  right_arm_joint_position: action/right_arm_joint_states
  right_effector_position: action/right_ee_joint_states
  arm_joint_position: action/arm_joint_states
  effector_position: action/ee_joint_states
texts:
  instruction:
    - {array: instructions, holds_json: true}
    - {array: instruction}
