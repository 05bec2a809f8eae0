"""Describes a screenshot or a document by its kind and its heading."""

import re
from statistics import median
from typing import TYPE_CHECKING

import numpy as np

from vlm_pipeline.encoders.detail import DOCUMENT_TEXT
from vlm_pipeline.images import Rgb
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.tasks.caption.lettering import is_legible, quoted
from vlm_pipeline.tasks.caption.sentences import with_article
from vlm_pipeline.tasks.caption.viewer import Viewer

if TYPE_CHECKING:
    from vlm_pipeline.text_layer.layer import Line, TextLayer

MIN_WORDS = 8  # Fewer are a sign or a label in a scene.
PAGE_WORDS = 60  # So many make a document, whatever the model takes it for.
MIN_PAPER = 0.5  # the share of a picture that is of about one colour, if it is paper or a screen
HEADING_ZONE = 0.4  # of the print's height, from the top
HEADING_SIZE = 1.15  # times that of most lines
MAX_HEADING_WORDS = 16
TITLE_LINES = 8  # among which a document may say what it is
PAPER_SHAPES = (11 / 8.5, 2**0.5)

_KINDS = ("photo", "screenshot", "document", "receipt", "chart", "poster")
_QUESTION = f"Is this a {', a '.join(_KINDS[:-1])} or a {_KINDS[-1]}? Give a very brief answer."
_NAMES_ITSELF = re.compile(r"(?:tax |sales )?(invoice|receipt|certificate)\b", re.IGNORECASE)


def describe_document(viewer: Viewer, description: str, excerpt_words: int = 0) -> str | None:
    """Return None for a photo. `description` is the model's own, and `excerpt_words` of the text may be quoted."""
    layer = viewer.text_layer(description)
    if layer is None or viewer.image is None:
        return None
    is_unread = layer.lacks_reader or layer.unknown_script
    if len(layer.words) < MIN_WORDS and not (is_unread and viewer.amount_of_print() >= DOCUMENT_TEXT):
        return None
    kind = viewer.ask(_QUESTION, GenerationOptions(choices=_KINDS)).text if viewer.is_steerable else "photo"
    is_page = len(layer.words) >= PAGE_WORDS
    if not is_page and (kind == "photo" or _paper_share(viewer.image.views.pixels[-1]) < MIN_PAPER):
        return None
    lines = [line for row in layer.rows() for line in row]
    heading = _heading(lines)
    title = " ".join(line.text for line in heading)
    titles = (_NAMES_ITSELF.match(line.text) for line in lines[:TITLE_LINES] if len(line.words) <= 4)
    named = next(filter(None, titles), None)
    if kind in ("photo", "document") and _is_screen(layer, viewer.image.views.pixels[-1]):
        kind = "screenshot"
    elif named and kind != "screenshot":
        kind = named[1].lower()
    subject = with_article("document" if kind == "photo" else kind).capitalize()
    if heading:
        sentence = f"{subject} with the heading {quoted(title)}."
        lines = lines[lines.index(heading[-1]) + 1 :]
    else:
        sentence = f"{subject}."
    room = excerpt_words - len(sentence.split()) - len(["Its", "text", "includes"])
    excerpt = _excerpt(lines, room if heading or excerpt_words else MAX_HEADING_WORDS)
    if not excerpt:
        return sentence
    return f"{sentence} Its text includes {excerpt}." if heading else f"{subject} whose text includes {excerpt}."


def _paper_share(rgb: Rgb) -> float:
    sample = rgb[::8, ::8].astype(np.int16)
    return float((np.abs(sample - np.median(sample, axis=(0, 1))).max(axis=2) < 24).mean())


def _is_screen(layer: "TextLayer", rgb: Rgb) -> bool:
    """Whether it has no noise, and is neither a PDF nor of a page's shape. The model takes screens for documents."""
    shape = max(layer.width, layer.height) / min(layer.width, layer.height)
    is_paper = layer.unit == "pt" or any(abs(shape - paper) < 0.03 for paper in PAPER_SHAPES)
    is_scan = layer.height > layer.width and shape < 1.7  # A phone's screen is taller.
    return not (is_paper or is_scan) and float((rgb[1:, 1:] == rgb[:-1, :-1]).all(axis=2).mean()) > MIN_PAPER


def _heading(lines: "list[Line]") -> "list[Line]":
    """Return the largest line near the top, with those that it runs on to. Print of one size has no heading."""
    legible = list(filter(is_legible, lines))
    if not legible:
        return []
    top, bottom = min(line.box.top for line in lines), max(line.box.bottom for line in lines)
    near_top = [line for line in legible if line.box.top <= top + HEADING_ZONE * (bottom - top)]
    largest = max((line.size for line in near_top), default=0)
    first = next((line for line in near_top if line.size >= 0.9 * largest), None)
    if first is None or len(first.words) > MAX_HEADING_WORDS:
        return []
    if first.size < HEADING_SIZE * median(line.size for line in lines):
        return [first] if first is lines[0] and len(first.words) <= MAX_HEADING_WORDS // 2 else []
    heading = [first]
    for line in legible[legible.index(first) + 1 :]:
        last = heading[-1].box
        is_below = -0.5 < (line.box.top - last.bottom) / first.size < 0.6 and line.box.left < last.right
        fits = sum(len(each.words) for each in (*heading, line)) <= MAX_HEADING_WORDS
        if is_below and fits and abs(line.size / first.size - 1) < 0.12:
            heading.append(line)
    return heading


def _excerpt(lines: "list[Line]", room: int) -> str:
    """Quote the first legible lines one by one, since neighbours may belong to different columns."""
    texts = []
    for line in filter(is_legible, lines):
        room -= len(line.words)
        if room < 0:
            break
        texts.append(quoted(line.text))
    return ", ".join(texts)
