"""The models that the page offers to its visitors."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from threading import Event

from vlm_pipeline.errors import InputError
from vlm_pipeline.models.cards import stored_names
from vlm_pipeline.models.catalogue import CATALOGUE
from vlm_pipeline.options.model import READING_MODEL, SEARCH_MODEL, ModelOptions
from vlm_pipeline.pool import Loader, ModelPool

MAX_LOADED_MODELS = 2


class ModelHost:
    """The names that visitors may choose, the pool that keeps a few of those models loaded, and the shared index."""

    def __init__(self, startup: ModelOptions, load: Loader | None = None, index: Path | None = None) -> None:
        self.default, self.index = startup.model, index
        self._options = {
            name: replace(startup.for_another(name), max_context_len=startup.max_context_len)
            for name in (self.default, *_known_names(), READING_MODEL)
        }
        self._options[self.default] = startup
        self.pool = ModelPool(max_models=MAX_LOADED_MODELS, load=load)

    @property
    def names(self) -> list[str]:
        """Those that answer questions."""
        return [name for name in self._options if name != READING_MODEL or name == self.default]

    def options(self, name: str) -> ModelOptions:
        if name not in self._options:
            raise InputError("This page does not offer that model. Choose one from the list.")
        return self._options[name]

    def load(self, name: str, cancel: Event) -> None:
        """Setting `cancel` ends the wait with `CancelledError`, and the loading goes on."""
        with self.pool.lease(self.options(name), cancel) as models:
            _ = models.pipeline


def _known_names() -> Iterator[str]:
    # A visitor may start a download, but only of a small model.
    yield from (alias for alias, listing in CATALOGUE.items() if alias.startswith("smolvlm") and listing.has_run)
    yield from (name for name in stored_names() if name != SEARCH_MODEL)
