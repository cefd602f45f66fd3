"""Stores in the first version of their format, with the dataset and tokenizer that they were made from.

Never regenerate them: a change of the format, or of how keys are made, raises the version and adds a migration.
"""

from pathlib import Path

import torch

from cotrain import CotrainStream


def test_stores_of_version_1_still_serve():
    batch = next(CotrainStream(Path(__file__).parent / "version_1/mix.yaml"))
    assert torch.equal(batch["latents.paint"][..., 0], batch["frame_index"])
    assert len(batch["latents"].unique(dim=0)) == 4
    embedding = batch["text_embedding"].long()
    assert torch.equal(embedding[..., 0] + 251 * embedding[..., 1], batch["text"] * batch["text_attention_mask"])
