"""Images to embeddings, with no answer in between."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import chain
from threading import Event

import numpy as np

from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.encoders.normalise import choose_preset
from vlm_pipeline.encoders.vision import Vision, fingerprint
from vlm_pipeline.errors import InputError
from vlm_pipeline.images.reading import ImageSource, count_pages, read_pages
from vlm_pipeline.models.loading import SearchModelError, load_parts, load_towers
from vlm_pipeline.models.rockchip.encoders import EXPORTED_FAMILIES, load_exported_vision
from vlm_pipeline.models.store.combinations import apply_saved
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import Progress


def embed_images(
    sources: Sequence[ImageSource], model: ModelOptions, options: ImageOptions, progress: Progress
) -> Embeddings:
    """The rows of every page of each source, in order."""
    for source in sources:
        count_pages(source)  # a bad file fails before the slow load
    rows = []
    with _open_vision(apply_saved(model), progress) as vision:
        norm = choose_preset(options, vision.processor.norm)
        for page in chain.from_iterable(map(read_pages, sources)):
            views = vision.processor.view(page.rgb, options)
            rows.append(vision.embed(views, norm, fingerprint(views, norm), Event()))
    return np.concatenate(rows)


@contextmanager
def _open_vision(options: ModelOptions, progress: Progress) -> Iterator[Vision]:
    if options.rockchip.family and options.vision_encoder:  # these say everything, so no decoder is loaded
        width = (
            options.rockchip.embedding_width
            and options.rockchip.embedding_width * EXPORTED_FAMILIES[options.rockchip.family].outputs
        )
        exported = load_exported_vision(options, width)
        with closing(exported.encoder):
            yield exported
        return
    try:
        decoder, vision = load_parts(options, progress)
        decoder.close()
    except SearchModelError:
        _, vision = load_towers(options, progress)
    if vision is None:
        raise InputError(f"{options.model} has no vision encoder. Add [[vision_encoder]] and [[family]].")
    with closing(vision.encoder):
        yield vision
