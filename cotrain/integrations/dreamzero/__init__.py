"""Train and serve DreamZero's own model on a recipe, with no change to its checkout.

- `python -m cotrain.integrations.dreamzero` takes the place of its `experiment.py`.
- `apply_fixes` and `Fixes`: the fixes of its model, for a loop of your own.
- `encoders`: its frozen encoders, for `cotrain precompute`.
- `DreamZeroPolicy`: its policy, for any robot.
"""

from cotrain.integrations.dreamzero.fixes import Fixes, apply_fixes
from cotrain.integrations.dreamzero.policy import DreamZeroPolicy

__all__ = ["DreamZeroPolicy", "Fixes", "apply_fixes"]
