"""Asks a real board what Rockchip's documents leave open. It reports what it sees and judges nothing."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from vlm_pipeline.decoders.rkllm import Images, Markers, Multimodal
from vlm_pipeline.diagnostics.rkllm_probe import Probe
from vlm_pipeline.errors import InputError, VlmError, as_flag, spell
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.models.resolver import resolve
from vlm_pipeline.models.rockchip.encoders import EXPORTED_FAMILIES, load_exported_vision
from vlm_pipeline.models.rockchip.loading import plan_rkllm
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.child import Child
from vlm_pipeline.samples import SAMPLES

ANSWER_TOKENS = 48
_PHOTOS = ("chelsea.png", "rocket.jpg")


class SelfTest:
    """Each experiment loads the model afresh, so that none sees another's state."""

    def __init__(self, options: ModelOptions, other_encoder: Path | None = None) -> None:
        if resolve(options.model).kind != "rkllm":
            raise InputError("--self-test runs a model on a Rockchip board. Give --model with an .rkllm file.")
        if other_encoder and not options.vision_encoder:
            raise InputError("--compare-encoder needs an encoder to compare with. Add --vision-encoder.")
        self._options, self._other_encoder = options, other_encoder
        setup, self._profile = plan_rkllm(options)
        self._setup = replace(setup, settings=replace(setup.settings, max_new_tokens=ANSWER_TOKENS))

    def report(self) -> Iterator[str]:
        experiments: dict[str, Callable[[], list[str]]] = {
            "1a. Library": self._library,
            "1b. Layout": lambda: self._probe("layout"),
            "2a. Text in each callback state": lambda: self._probe("callback_text"),
            "2b. A prompt longer than the context": lambda: self._probe("overflow"),
            "3a. After an abort": lambda: self._probe("after_abort"),
            "3b. After a pause": lambda: self._probe("after_pause"),
            "4. A second image": lambda: self._images(self._profile.markers),
            "5a. SmolVLM with its publisher's markers": self._smolvlm_markers,
            "5b. Templates": lambda: self._probe("own_template"),
            "6. Two encoders on one image": self._compare_encoders,
        }
        yield f"Model {self._setup.model.name}, family {self._options.rockchip.family}"
        for title, experiment in experiments.items():
            yield f"\n{title}"
            try:
                yield from (f"   {line}" for line in experiment())
            except VlmError as error:
                yield f"   failed: {spell(error, as_flag)}"

    def _library(self) -> list[str]:
        data = self._setup.library.path.read_bytes()
        blob = hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()
        texts = {name: f"multimodal_input.{name}".encode() in data for name in ("image", "audio")}
        return [f"banner: {self._setup.library.banner()}", f"git blob: {blob}", f"mentions input blocks: {texts}"]

    def _probe(self, name: str, *arguments: object, markers: Markers | None = None) -> list[str]:
        settings = replace(self._setup.settings, image_markers=markers or self._profile.markers)
        setup = replace(self._setup, settings=settings)
        with closing(Child("The RKLLM runtime", Probe, setup, self._profile.template)) as child:
            banner = [f"printed: {line}" for line in child.console().splitlines()] if name == "layout" else []
            return [*banner, *child.call(name, *arguments)]

    def _images(self, markers: Markers) -> list[str]:
        if self._options.vision_encoder is None:
            return ["not run: give --vision-encoder"]
        encoded = _encode(self._options, _PHOTOS)
        self._profile.check_width(encoded[0].embeddings.shape[-1], self._profile.outputs)
        inputs = [Multimodal("<image>What is in this image?", images) for images in encoded]
        return self._probe("images", *inputs, markers=markers)

    def _smolvlm_markers(self) -> list[str]:
        if self._options.rockchip.family != "smolvlm":
            return ["not run: this is another family"]
        return self._images(Markers(*EXPORTED_FAMILIES["smolvlm"].around, self._profile.markers.content))

    def _compare_encoders(self) -> list[str]:
        if self._other_encoder is None:
            return ["not run: give the .onnx that the .rknn was made from with --compare-encoder"]
        ours, theirs = (
            _encode(replace(self._options, vision_encoder=path), _PHOTOS[:1])[0].embeddings[0]
            for path in (self._options.vision_encoder, self._other_encoder)
        )
        if ours.shape != theirs.shape:
            return [f"shapes differ: {ours.shape} and {theirs.shape}"]
        cosines = (ours * theirs).sum(1) / (np.linalg.norm(ours, axis=1) * np.linalg.norm(theirs, axis=1))
        return [
            f"shape {ours.shape}; cosine per token: mean {cosines.mean():.4f}, least {cosines.min():.4f}; "
            f"largest difference {np.abs(ours - theirs).max():.4g}"
        ]


def _encode(options: ModelOptions, photos: tuple[str, ...]) -> list[Images]:
    vision = load_exported_vision(options, None)
    with closing(vision.encoder) as encoder:
        views = [vision.processor.view(read_image(SAMPLES / name), ImageOptions()).pixels[0] for name in photos]
        return [Images(encoder.encode(view, vision.processor.norm)[None], view.shape[:2]) for view in views]
