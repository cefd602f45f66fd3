"""Train LeRobot's policies on a recipe, and drive robots with them. Importing this imports LeRobot."""

from cotrain.errors import CotrainError

try:
    from lerobot import __version__ as _version
except ImportError:
    raise CotrainError("LeRobot is not installed.", "On Python 3.12: pip install 'lerobot[training]==0.7.1'.") from None
if not _version.startswith("0.7."):
    raise CotrainError(f"This is LeRobot {_version}, and cotrain knows only 0.7.", "Install lerobot==0.7.1.")

from cotrain.integrations.lerobot.batches import PolicyBatches
from cotrain.integrations.lerobot.policy import LeRobotPolicy

__all__ = ["LeRobotPolicy", "PolicyBatches"]
