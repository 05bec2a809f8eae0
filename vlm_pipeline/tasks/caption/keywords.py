"""Which of a vocabulary's keywords fit a picture: the search model proposes, and the captioning model confirms."""

import math
from collections.abc import Callable
from pathlib import Path
from threading import Lock
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.embedder import Embedder
from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.images import Rgb
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.model import SEARCH_MODEL
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.pool import Models
from vlm_pipeline.runtime.progress import terminal_progress
from vlm_pipeline.storage.cache import derived, digest
from vlm_pipeline.storage.paths import vlm_home
from vlm_pipeline.tasks.caption.keyword_tables import Keyword
from vlm_pipeline.tasks.caption.vocabulary import Vocabulary

CANDIDATES, MAX_KEYWORDS = 10, 25
# Similarities: below the first a word is out, at the second it is as likely as not, and above the third it is in.
UNLIKELY, EVEN, CERTAIN = 0.03, 0.08, 0.14
ODDS_PER_SIMILARITY = 40  # log-odds
_PHRASE = "a photo of a {}."
_YES_OR_NO = GenerationOptions(choices=("yes", "no"))


class Tagger:
    def __init__(self, search: Embedder, vocabulary: Vocabulary) -> None:
        self._search, self._vocabulary = search, vocabulary
        self._words = list(dict.fromkeys(keyword[-1] for keyword in vocabulary))
        key = digest(SEARCH_MODEL, _PHRASE, self._words, search.embed_text(_PHRASE).round(2).tolist())
        folder = derived(vlm_home() / "cache" / f"keywords-{digest(self._words)}", key, self._embed_words)
        self._vectors: Embeddings = np.load(folder / "vectors.npy")

    def prepare(self, rgb: Rgb) -> PromptImage:
        return self._search.prepare(rgb)

    def fields(
        self, view: PromptImage, image: PromptImage, pipeline: Pipeline, collect: Callable[[Stream], Answer]
    ) -> dict[str, Any]:
        """`view` is the picture as `prepare` gave it, and `image` as `pipeline` sees it."""
        words = [] if image.blank else self._fitting(view, image, pipeline, collect)
        paths: list[Keyword] = [keyword for word in words for keyword in self._vocabulary if keyword[-1] == word]
        has_hierarchy = any(len(keyword) > 1 for keyword in self._vocabulary)
        return {"keywords": words} | ({"keyword_paths": list(map("|".join, paths))} if has_hierarchy else {})

    def _fitting(
        self, view: PromptImage, image: PromptImage, pipeline: Pipeline, collect: Callable[[Stream], Answer]
    ) -> list[str]:
        similarity, odds = self._vectors @ self._search.embed_image(view), {}
        for rank, at in enumerate(np.argsort(-similarity)[:MAX_KEYWORDS]):
            word, alike = self._words[at], float(similarity[at])
            if alike < UNLIKELY or (rank >= CANDIDATES and alike < EVEN):
                break
            odds[word] = ODDS_PER_SIMILARITY * (alike - EVEN)
            if alike < CERTAIN and pipeline.decoder.is_steerable:
                question = (
                    f"Is there {'an' if word[0].lower() in 'aeiou' else 'a'} {word} in the image? Answer yes or no."
                )
                shares = collect(pipeline.respond([Message("user", (image, question))], _YES_OR_NO)).probabilities
                odds[word] += math.log((shares.get("yes", 0) + 1e-4) / (shares.get("no", 1) + 1e-4))
        return sorted((word for word in odds if odds[word] > 0), key=lambda word: -odds[word])

    def _embed_words(self, folder: Path) -> None:
        vectors = []
        with terminal_progress() as progress:
            for done, word in enumerate(self._words):
                progress("Reading the keywords", done / len(self._words))
                vectors.append(self._search.embed_text(_PHRASE.format(word)))
        np.save(folder / "vectors.npy", np.stack(vectors))


_taggers: WeakKeyDictionary[Models, dict[Vocabulary, Tagger]] = WeakKeyDictionary()
_lock = Lock()


def tagger_for(models: Models, vocabulary: Vocabulary) -> Tagger:
    with _lock:
        if vocabulary not in (known := _taggers.setdefault(models, {})):
            known[vocabulary] = Tagger(models.embedder(), vocabulary)
        return known[vocabulary]
