"""python -m cotrain.integrations.lerobot --recipe RECIPE, followed by the arguments of lerobot-train."""

import sys

from cotrain.errors import CotrainError
from cotrain.integrations.lerobot.training import main

try:
    main(sys.argv[1:])
except CotrainError as error:
    sys.exit(f"error: {error}")
