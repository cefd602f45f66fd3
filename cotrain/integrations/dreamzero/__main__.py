"""Takes the place of DreamZero's `experiment.py` on its launch line."""

import logging
import sys
from typing import Any

from cotrain.errors import CotrainError
from cotrain.integrations.dreamzero.checkout import config_folder


def main() -> None:
    configs = config_folder()
    import hydra  # only now, as it comes with DreamZero

    hydra.main(configs, "conf", version_base=None)(_train)()


def _train(config: Any) -> None:
    from cotrain.integrations.dreamzero.experiment import Experiment, upstream

    _show_warnings()
    try:
        Experiment(upstream.apply_action_overrides(config)).train()
    except CotrainError as error:  # Hydra would bury it under the launch line and a traceback
        sys.exit(str(error))


def _show_warnings() -> None:
    """DreamZero's config has Hydra silence every logger, and with them all word of bad data and outages."""
    for name in list(logging.root.manager.loggerDict):
        if name.partition(".")[0] == "cotrain":
            logging.getLogger(name).disabled = False
    logging.getLogger("cotrain").setLevel(logging.WARNING)


if __name__ == "__main__":
    try:
        main()
    except CotrainError as error:
        sys.exit(str(error))
