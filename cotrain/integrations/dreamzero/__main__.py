"""Takes the place of DreamZero's `experiment.py` on its launch line."""

import sys
from pathlib import Path
from typing import Any

from cotrain.errors import CotrainError
from cotrain.integrations.dreamzero.checkout import dreamzero_module


def main() -> None:
    configs = Path(dreamzero_module("utils").__path__[0]).with_name("configs")
    import hydra  # only now, as it comes with DreamZero

    hydra.main(str(configs), "conf", version_base=None)(_train)()


def _train(config: Any) -> None:
    from cotrain.integrations.dreamzero.experiment import Experiment, upstream

    try:
        Experiment(upstream.apply_action_overrides(config)).train()
    except CotrainError as error:  # Hydra would bury it under the launch line and a traceback
        sys.exit(str(error))


if __name__ == "__main__":
    try:
        main()
    except CotrainError as error:
        sys.exit(str(error))
