"""The models that requests may name. A name only chooses from a list, so it never opens a path or starts a download."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from vlm_pipeline.embedder import Embedder
from vlm_pipeline.errors import InputError, ModelError
from vlm_pipeline.models.cards import ModelCard, read_card, stored_names
from vlm_pipeline.models.catalogue import ALIASES
from vlm_pipeline.models.loading import stored_files
from vlm_pipeline.models.resolver import alias_of, resolve
from vlm_pipeline.models.store.combinations import saved_names
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.storage.fingerprints import file_stamp
from vlm_pipeline.ui.server.failures import RequestError
from vlm_pipeline.ui.server.settings import RequestDefaults


@dataclass(frozen=True)
class ServedModel:
    """A model that requests may name, with their defaults. It need not be loaded."""

    name: str
    options: ModelOptions
    card: ModelCard
    image_options: ImageOptions
    generation: RequestDefaults
    aliases: tuple[str, ...] = ()

    def load(self, models: Models) -> Pipeline | Embedder:
        """Get the model from a lease that was taken with its `options`."""
        return models.embedder(self.options.model) if self.card.is_search_model else models.pipeline


class ModelMenu:
    """The server's own model, and those in the store, even if they were pulled after it started.

    Its methods read the store, so they belong on a thread.
    """

    def __init__(
        self, models: Models, aliases: tuple[str, ...], image_options: ImageOptions, generation: RequestDefaults
    ) -> None:
        model = models.named_model()
        if model.vision is not None or any(image_options.changed()):  # unusable flags fail now, not on each request
            model.prepare(np.zeros((64, 64, 3), np.uint8), image_options)
        self.default = ServedModel(model.name, models.options, _card_of(model), image_options, generation, aliases)
        self._own_names = set(map(_plain, (model.name, *aliases)))
        if models.options.model not in saved_names():
            with suppress(ModelError):  # A local checkpoint's copy in the store is the same model.
                self._own_names.add(_plain(_shown(resolve(models.options.model).name)))

    def all(self) -> list[ServedModel]:
        """Return every model that can be used, the server's own first."""
        found = [self.default]
        for name, stored in self._others().items():
            with suppress(InputError):  # A damaged model must not hide the others.
                found += filter(None, [self._served(name, stored)])
        return found

    def find(self, name: str | None) -> ServedModel | None:
        """Return the model of this name, or None if it is absent or made up. Refuses an alias that is not pulled."""
        if not name:
            return None
        plain = _plain(name)
        if plain in self._own_names:
            return self.default
        for shown, stored in self._others().items():
            if _plain(shown) == plain and (served := self._served(shown, stored)):
                return served
        if plain in ALIASES:
            raise _not_found(f"{plain} is not in this server's store. Run `vlm pull {plain}` there, or name another.")
        return None

    def for_answers(self, name: str | None) -> ServedModel:
        """Many chat clients send a name that their user cannot change, so the server's own model answers to any."""
        served = self.find(name) or self.default
        if served.card.is_search_model:
            raise InputError(f"{served.name} is a search model, which writes no answers. Name another in `model`.")
        return served

    def for_vectors(self, name: str | None) -> ServedModel:
        """Vectors of two models cannot be compared, and nothing in them shows it, so no model stands in for another."""
        served = self.find(name) if name else self.default
        if served is None:
            names = ", ".join(each.name for each in self.all())
            raise _not_found(f"There is no model {str(name)[:100]!r} here. Name one of {names}.")
        return served

    def _others(self) -> dict[str, str]:
        """Return each one's value of `--model`, by the name that clients see, which has none of our folders."""
        shown = {_shown(name): name for name in stored_names()}
        return {name: stored for name, stored in shown.items() if _plain(name) not in self._own_names}

    def _served(self, name: str, stored: str) -> ServedModel | None:
        default = self.default
        options = default.options.for_another(stored)
        card = _cached_card(options, tuple(file_stamp(file) for file in stored_files(options)))
        if card is None:
            return None
        if card.is_search_model:
            options = default.options.for_search(stored)
        # The other image flags, such as a normalisation, are about the server's own model.
        image_options = ImageOptions() if card.is_search_model else ImageOptions(detail=default.image_options.detail)
        generation = replace(default.generation, enable_thinking=default.generation.enable_thinking and card.thinks)
        return ServedModel(name, options, card, image_options, generation)


@lru_cache(maxsize=256)
def _cached_card(options: ModelOptions, stamps: object) -> ModelCard | None:
    return read_card(options)


def _card_of(model: Pipeline | Embedder) -> ModelCard:
    if isinstance(model, Embedder):
        return ModelCard(context_length=model.text_tower.context_length, has_vision=True, is_search_model=True)
    return ModelCard(
        context_length=model.decoder.context_length,
        has_vision=model.vision is not None,
        thinks=model.decoder.thinks,
        writes_doctags=model.decoder.writes_doctags,
        tool_format=model.decoder.tool_format,
    )


def _shown(name: str) -> str:
    return Path(name).name if Path(name).is_absolute() else name


def _plain(name: str) -> str:
    """Return what all spellings of a name share: in any case, with Ollama's default tag, or as its hub id."""
    return alias_of(name.lower().removesuffix(":latest"))


def _not_found(message: str) -> RequestError:
    return RequestError(404, "model_not_found", message)
