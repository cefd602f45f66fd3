"""State and action steps, and what it takes to write one. Importing this registers the built-in steps."""

from cotrain.steps import arms, grippers, parts, relative, rotations  # noqa: F401
from cotrain.steps.space import Dimension, Motion, Parts, PartSpec, Space
from cotrain.steps.step import PartStep, Step, register_step

__all__ = ["Dimension", "Motion", "PartSpec", "PartStep", "Parts", "Space", "Step", "register_step"]
