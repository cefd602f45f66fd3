"""The stores that a recipe names."""

from dataclasses import dataclass, replace
from typing import Self

from cotrain.mixture.mixture import BoundMixture
from cotrain.recipe.mixture import Mixture
from cotrain.samples.collate import CotrainCollator, collator_for
from cotrain.stores.latents import LatentStore
from cotrain.stores.staleness import check_encoder, check_labels
from cotrain.stores.store import Store
from cotrain.stores.text import TextStore
from cotrain.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Stores:
    text: TextStore | None = None
    latents: LatentStore | None = None

    @classmethod
    def open(cls, mixture: BoundMixture) -> Self:
        """`check` them before use."""
        recipe = mixture.recipe
        address, retry_seconds = recipe.precomputed.latents, recipe.on_error.retry_seconds
        latents = LatentStore(Store.open(address, "latents", retry_seconds), mixture) if address else None
        return cls(open_text_store(recipe), latents)

    def collator(self, recipe: Mixture) -> CotrainCollator:
        return collator_for(recipe, self.text.embeddings if self.text else None)

    def check(self, mixture: BoundMixture, tokenizer: Tokenizer) -> None:
        """Refuse a stale store."""
        for dataset in mixture.datasets:
            check_labels(dataset)
        if self.text:
            check_encoder(self.text.store, mixture.recipe.precomputed.text_encoder)
            self.text.check(mixture, tokenizer)
        if self.latents:
            check_encoder(self.latents.store, mixture.recipe.precomputed.latents_encoder)
            self.latents.check(mixture)

    def served(self, mixture: BoundMixture) -> BoundMixture:
        """The mixture that draws from the stored windows; or else itself, once its videos are seen to be readable."""
        facts: dict[str, object] = {}
        if self.text:
            facts["precomputed.text_encoder"] = self.text.store.manifest.encoder.fact
        if self.latents:
            stored = self.latents.set
            mixture = mixture.drawing_from(stored)
            facts["precomputed.latents"] = {"every": stored.every, "augmentations": stored.augmentations}
            facts["precomputed.latents_encoder"] = self.latents.store.manifest.encoder.fact
            facts |= {"precomputed.latents.late_starts": True} if stored.late_starts else {}
        else:
            mixture.probe_cameras()
        return replace(mixture, store_facts=facts)


def open_text_store(recipe: Mixture) -> TextStore | None:
    address = recipe.precomputed.text
    return TextStore(Store.open(address, "text", recipe.on_error.retry_seconds)) if address else None
