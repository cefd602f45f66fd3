"""Raw state and action to normalised vectors and back: an embodiment's steps, then its normalisers."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cotrain.recipe.embodiment import Embodiment
from cotrain.steps.chain import Chain
from cotrain.steps.masked import Masked
from cotrain.steps.normalizer import Normalizer, Statistics
from cotrain.steps.space import KINDS, Kind, Motion, Parts


@dataclass(frozen=True)
class MotionCodec:
    chain: Chain
    normalizers: dict[Kind, Normalizer]  # none for an absent state or action

    @classmethod
    def bind(cls, embodiment: Embodiment, statistics: Statistics, block_steps: int) -> Self:
        chain = Chain.bind(embodiment)
        kinds = [kind for kind in KINDS if chain.output[kind]]
        modes = embodiment.normalize
        return cls(chain, {kind: Normalizer.bind(kind, chain.output, modes, statistics, block_steps) for kind in kinds})

    def encode(self, motion: Motion, real_steps: np.ndarray) -> tuple[Masked, Masked]:
        """State [K, width] and action [K * H, width]. `real_steps` is bool [K, H]."""
        motion = self.chain.forward(motion)
        return self._masked("state", motion.state, real_steps[:, 0]), self._masked("action", motion.action, real_steps)

    def encode_state(self, state: Parts, blocks: int) -> Masked:
        return self._masked("state", self.chain.states(state, blocks)[-1], np.ones(blocks, bool))

    def decode(self, action: np.ndarray, state: Parts) -> dict[str, np.ndarray]:
        """Normalised and padded [N, H, any] to the robot's parts, given the raw state [N, width] of each block."""
        normalizer = self.normalizers["action"]
        values = normalizer.inverse(action[..., : len(normalizer.real)])
        return self.chain.inverse(self.chain.output.split("action", values), state)

    def _masked(self, kind: Kind, parts: Parts, real_rows: np.ndarray) -> Masked:
        if kind not in self.normalizers:
            return Masked.absent(real_rows.size)
        normalizer = self.normalizers[kind]
        values = normalizer.forward(self.chain.output.join(kind, parts))
        return Masked(values.reshape(real_rows.size, -1), real_rows.reshape(-1, 1) & normalizer.real)
