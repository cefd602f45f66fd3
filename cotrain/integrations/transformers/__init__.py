"""Everything that knows `transformers.Trainer`."""

from cotrain.integrations.transformers.trainer import CotrainTrainer, CotrainTrainerMixin

__all__ = ["CotrainTrainer", "CotrainTrainerMixin"]
