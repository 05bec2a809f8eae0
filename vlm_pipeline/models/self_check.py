"""Asks a newly converted model about the sample images. A wrong conversion raises nothing: it only answers badly."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from PIL import Image, ImageDraw

from vlm_pipeline.decoders.asker import Asker
from vlm_pipeline.decoders.gguf.engine import GgufEngine
from vlm_pipeline.encoders.base import Embeddings
from vlm_pipeline.encoders.vision import Vision, fingerprint
from vlm_pipeline.errors import ContextOverflowError, VlmError, notify
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.reading import read_image
from vlm_pipeline.messages import Message, PromptImage
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.devices import CPU, device_identity
from vlm_pipeline.runtime.progress import Progress
from vlm_pipeline.samples import SAMPLES
from vlm_pipeline.storage.cache import derived, derived_root, digest

VERSION = 1  # raise when the questions change
RECORD = "answers.json"
ANSWER_TOKENS = 96


@dataclass(frozen=True)
class SampleQuestion:
    picture: Callable[[], Rgb]
    question: str
    facts: tuple[str, ...]  # patterns that must all be in the answer, in lower case
    options: ImageOptions = ImageOptions(detail="low")


def _sample(name: str, rows: int | None = None) -> Callable[[], Rgb]:
    return lambda: read_image(SAMPLES / name)[:rows]


def _page() -> Rgb:
    page = Image.new("RGB", (512, 512), "white")
    body = "The orchard gave 1,482 crates of apples\nin September, which is 37 more than last\n"
    body += "year. Pears were picked two weeks later."
    ImageDraw.Draw(page).text((40, 40), "Harvest report", "black", font_size=33)
    ImageDraw.Draw(page).multiline_text((40, 110), body, "black", spacing=8, font_size=22)
    return read_image(page)


QUESTIONS = (
    SampleQuestion(_sample("chelsea.png"), "What animal is this?", ("cat",)),
    SampleQuestion(_sample("coffee.png"), "What drink is in the cup?", ("coffee|espresso",)),
    SampleQuestion(_sample("chart.png"), "What is the title of this chart?", ("fruit sold in march",)),
    SampleQuestion(_sample("receipt.png", 600), "What is the name of the shop?", ("maple",)),
)
# A model that was trained to write DocTags answers no questions, and reads only from tiles.
_CONVERT, _TILED = "Convert this page to docling.", ImageOptions(detail="high", max_image_tokens=320)
PAGE_QUESTIONS = (
    SampleQuestion(
        _page, _CONVERT, ("harvest report", "1,482 crates of apples in september", "37 more", "two weeks"), _TILED
    ),
    SampleQuestion(_sample("receipt.png"), _CONVERT, ("maple market", "555-0142"), _TILED),
)


@dataclass(frozen=True)
class Verdict:
    asked: int
    misses: list[str]  # in words

    @property
    def is_broken(self) -> bool:
        """Even a sound small model may miss one."""
        return 2 * len(self.misses) >= max(self.asked, 4)


def ask_samples(decoder: GgufEngine, vision: Vision, progress: Progress) -> Verdict:
    def embed(image: PromptImage) -> Embeddings:
        return vision.embed(image.views, image.norm, image.key, Event())

    questions, misses = PAGE_QUESTIONS if decoder.writes_doctags else QUESTIONS, []
    for done, each in enumerate(questions):
        progress("Checking the model's answers", done / len(questions))
        views = vision.processor.view(each.picture(), each.options)
        image = PromptImage(views, vision.processor.norm, fingerprint(views, vision.processor.norm))
        options = GenerationOptions(max_new_tokens=ANSWER_TOKENS)
        try:
            answer = Asker(decoder, Event(), embed).ask([Message("user", (image, each.question))], options)
            said = answer.text or answer.thinking
        except ContextOverflowError:
            raise
        except VlmError as error:
            said = f"(an error: {error})"
        if not all(re.search(rf"\b(?:{fact})", said.lower()) for fact in each.facts):
            misses.append(f"asked {each.question!r}, it said {said[:60]!r}")
    return Verdict(len(questions), misses)


def check_once(file: GgufFile, providers: tuple[str, str], ask: Callable[[], Verdict], name: str) -> Verdict:
    """The verdict is kept with the model, and a bad one is repeated at each use.

    It holds only for the devices of the decoder's and the encoder's `providers`, since one of those may be at fault.
    """

    def build(folder: Path) -> None:
        (folder / RECORD).write_text(json.dumps(vars(ask())), encoding="utf-8")

    is_on_cpu = set(providers) == {CPU}
    place = "cpu" if is_on_cpu else digest([(each, device_identity(each)) for each in providers])
    folder = derived(derived_root(file.path) / f"self-check-{place}", digest(VERSION, file.identity), build)
    verdict = Verdict(**json.loads((folder / RECORD).read_bytes()))
    if verdict.is_broken:
        notify(
            f"Warning: {name} looks broken. It got {len(verdict.misses)} of {verdict.asked} questions about the sample "
            f"images wrong: {verdict.misses[0]}. Unless it was trained for another task, do not trust its answers. "
            f"Try {'' if is_on_cpu else 'the CPU, or '}another model or quantisation, and report this one."
        )
    return verdict
