"""A page made ready for reading: upright, with its ink and its text layer found."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.encoders.geometry import resize
from vlm_pipeline.encoders.orientation import quarter_turns
from vlm_pipeline.images import Rgb
from vlm_pipeline.images.reading import Page
from vlm_pipeline.tasks.read.blocks import Block, Box, Kind
from vlm_pipeline.tasks.read.ink import Ink
from vlm_pipeline.tasks.read.text_layer import Word, words_of

TILE, MAX_TILES = 512, 4  # a DocTags model's: pixels along a tile, and tiles along a side
PRINT_PIXELS = 17  # the height that small letters get. With half of it they are still read, but lines are skipped
MARGIN = 0.08  # of the height
LARGE_PRINT = 1.2  # beside the page's
MAX_ASPECT = 2.2  # a taller page, such as a receipt, is read in bands


class PageImage:
    def __init__(self, page: Page, use_layer: bool) -> None:
        turns = _layer_turns(page) if use_layer else None
        self.turns = quarter_turns(page.rgb) if turns is None else turns
        self.rgb = np.ascontiguousarray(np.rot90(page.rgb, self.turns))
        self.ink = Ink(self.rgb)
        layer = page.text if use_layer and page.text and page.text.glyphs else None
        self._tilt = 0 if layer else self.ink.tilt()
        if self._tilt and not self._keeps_all_print():
            self._tilt = 0
        if self._tilt:
            matrix, size = self._rotation(self._tilt), self.rgb.shape[1::-1]
            self.rgb = np.asarray(
                cv2.warpAffine(self.rgb, matrix, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE), np.uint8
            )
            self.ink = Ink(self.rgb)
        self.words: list[Word] = []  # hidden ones too, which make good drafts
        self.graphics = self.ink  # all but the text layer
        if layer:
            self.words = words_of(layer, page.rgb, self.turns)
            self.graphics = Ink(np.ascontiguousarray(np.rot90(layer.graphics, self.turns)))
        self.visible = [word for word in self.words if word.is_visible]
        self._unit, self._scale = ("pt", page.text.points) if page.text else ("px", page.reduction)

    def visible_in(self, box: Box) -> list[Word]:
        return [word for word in self.visible if box.holds(word.box)]

    def is_all_layer(self, box: Box) -> bool:
        """Whether the text layer has, and may be believed about, all that is printed there."""
        words = self.visible_in(box)
        is_sound = sum(word.is_trusted for word in words) > 0.8 * len(words)
        return is_sound and self.graphics.count_in(box) <= 0.1 * self.ink.count_in(box)

    def bands(self) -> Iterator[Box]:
        """The page without its margins."""
        content = self.ink.content()
        count = math.ceil(content.height / max(MAX_ASPECT * content.width, 100 * self.ink.print_height))
        step = content.height / count
        cuts = [self.ink.gap_near(content.top + step * at, step / 8) for at in range(1, count)]
        for top, bottom in pairwise([content.top, *cuts, content.bottom]):
            yield content._replace(top=top, bottom=bottom)

    def crop(self, box: Box) -> Rgb:
        return np.ascontiguousarray(self.rgb[box.slices])

    def sheet(self, box: Box) -> tuple[Rgb, Box]:
        """A region at as few whole tiles as its print needs, and the box that they show. Blank ones are one colour."""
        scale = min(PRINT_PIXELS / self.ink.print_height_in(box), MAX_TILES * TILE / max(box.width, box.height))
        columns, rows = (max(math.ceil(side * scale / TILE - 0.15), 1) for side in (box.width, box.height))
        columns += columns * rows == 1  # the model reads only from tiles
        # A small region is filled up with paper, where stretching would distort its letters.
        width, height = (
            max(side, count * TILE / scale / 1.6) for side, count in ((box.width, columns), (box.height, rows))
        )
        shown = Box(box.left, box.top, box.left + width, box.top + height)
        pixels = self.crop(box)
        paper = np.median(pixels[::7, ::7], axis=(0, 1)).tolist()
        spare = max(round(height) - pixels.shape[0], 0), max(round(width) - pixels.shape[1], 0)
        padded = cv2.copyMakeBorder(pixels, 0, spare[0], 0, spare[1], cv2.BORDER_CONSTANT, value=paper)
        sheet = resize(np.asarray(padded, np.uint8), columns * TILE, rows * TILE)
        for row, column in np.ndindex(rows, columns):
            part = shown.part(Box(column / columns, row / rows, (column + 1) / columns, (row + 1) / rows))
            seen = Box(part.left, part.top, min(part.right, box.right), min(part.bottom, box.bottom))
            if min(seen.width, seen.height) <= 0 or not self.ink.touches(seen.grown(self.ink.print_height)):
                sheet[row * TILE : (row + 1) * TILE, column * TILE : (column + 1) * TILE] = paper
        return sheet, shown

    def kind_of(self, box: Box) -> Kind:
        """What print is that the model gave no kind, by its size and place."""
        size, height = self.ink.print_height_in(box), self.ink.page.height
        if box.height > 3 * size or len(self.ink.marks) < 5 * self.ink.count_in(box):
            return "text"
        if size > LARGE_PRINT * self.ink.print_height:
            return "heading"
        return (
            "page_header"
            if box.bottom < MARGIN * height
            else "page_footer"
            if box.top > (1 - MARGIN) * height
            else "text"
        )

    def size(self) -> dict[str, Any]:
        _, _, width, height = self.place(self.ink.page)
        return {"width": width, "height": height, "unit": self._unit}

    def place(self, box: Box) -> list[float]:
        """In the page's own coordinates, as a viewer shows it."""
        height, width = self.rgb.shape[:2]
        corners = self._rotation(-self._tilt) @ [[box.left, box.right] * 2, [box.top] * 2 + [box.bottom] * 2, [1] * 4]
        inside = Box(*np.clip([*corners.min(axis=1), *corners.max(axis=1)], 0, (width, height) * 2))
        return [round(float(side * self._scale), 1) for side in inside.turned(-self.turns % 4, height, width)]

    def record(self, block: Block, page: int) -> dict[str, Any]:
        record: dict[str, Any] = {"kind": block.kind, "text": block.text, "page": page, "box": self.place(block.box)}
        if block.kind in ("heading", "list_item"):
            record["level"] = block.level
        if block.marker:
            record["language" if block.kind == "code" else "marker"] = block.marker
        if block.cells:
            rows = ([cell.text for cell in block.cells if cell.row == row] for row in range(block.cells[-1].row + 1))
            record |= {"text": "\n".join(map("\t".join, rows)), "cells": list(map(asdict, block.cells))}
        return record

    def _keeps_all_print(self) -> bool:
        """Levelling cuts off the picture's corners."""
        marks = self.ink.marks
        x, y = self._rotation(self._tilt) @ np.vstack([(marks[:, :2] + marks[:, 2:]).T / 2, np.ones(len(marks))])
        return bool(np.mean((x < 0) | (y < 0) | (x > self.ink.page.right) | (y > self.ink.page.bottom)) < 0.002)

    def _rotation(self, degrees: float) -> NDArray[np.float64]:
        return np.asarray(
            cv2.getRotationMatrix2D((self.rgb.shape[1] / 2, self.rgb.shape[0] / 2), degrees, 1), np.float64
        )


def _layer_turns(page: Page) -> int | None:
    """By the direction of most of its text, if it has much."""
    if not page.text or len(page.text.glyphs) < 30 or np.array_equal(page.text.graphics, page.rgb):
        return None
    return page.text.quarter_turns
