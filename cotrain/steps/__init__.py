"""State and action steps, and what it takes to write one. Importing this registers the built-in steps."""

from cotrain.steps import arms, poses, relative, rotations  # noqa: F401
from cotrain.steps.base import PartStep, Step, register_step
from cotrain.steps.space import Dimension, Motion, Parts, PartSpec, Space

__all__ = ["Dimension", "Motion", "PartSpec", "PartStep", "Parts", "Space", "Step", "register_step"]
