"""SigLIP2, which puts texts and images in one space so that they can be compared."""

from threading import Event

import numpy as np

from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.encoders.normalise import choose_preset
from vlm_pipeline.encoders.vision import Vision, fingerprint
from vlm_pipeline.images.reading import ImageSource, Page, read_image
from vlm_pipeline.messages import PromptImage
from vlm_pipeline.models.loading import load_towers
from vlm_pipeline.models.resolver import display_name
from vlm_pipeline.models.text_tower import TextTower
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import Progress, silent


class Embedder:
    """Gives vectors of unit length, whose dot product is their similarity. Safe to share between threads."""

    def __init__(self, name: str, text_tower: TextTower, vision: Vision) -> None:
        self.name = name
        self.text_tower = text_tower
        self.vision = vision

    @classmethod
    def load(cls, options: ModelOptions, progress: Progress = silent) -> "Embedder":
        return cls(display_name(options.model), *load_towers(options, progress))

    def prepare(self, source: ImageSource | Page, options: ImageOptions | None = None) -> PromptImage:
        """Read and fit an image, so that its full-size pixels need not be kept until it is embedded."""
        options = options or ImageOptions()
        rgb = source.rgb if isinstance(source, Page) else read_image(source)
        views = self.vision.processor.view(rgb, options)
        norm = choose_preset(options, self.vision.processor.norm)
        return PromptImage(views, norm, fingerprint(views, norm))

    def embed_image(self, image: ImageSource | Page | PromptImage) -> Embeddings:
        """Return the vector of an image, or of one that `prepare` gave."""
        image = image if isinstance(image, PromptImage) else self.prepare(image)
        return unit_mean(self.vision.embed(image.views, image.norm, image.key, Event()))

    def embed_text(self, text: str) -> Embeddings:
        """Return the vector of a text. That of a long text is the mean of its parts' vectors."""
        return unit_mean(self.text_tower.encode(text))

    def close(self) -> None:
        self.text_tower.close()
        self.vision.encoder.close()


def unit_mean(rows: Embeddings) -> Embeddings:
    """Return the mean of some vectors, scaled to unit length."""
    mean: Embeddings = rows.mean(axis=0)
    return mean / (np.linalg.norm(mean) or 1)
