"""Opens the text reader from a folder of its files, and proves that it reads."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vlm_pipeline.errors import ModelError
from vlm_pipeline.ocr.detection import Detector
from vlm_pipeline.ocr.files import CHARACTERS, DETECTION, RECOGNITION
from vlm_pipeline.ocr.reader import TextReader
from vlm_pipeline.ocr.recognition import Recogniser
from vlm_pipeline.runtime.sessions import open_session

CHECK_TEXT = "Quiz 79 by 40%"


def open_reader(folder: Path, threads: int | None = None) -> TextReader:
    """The reader whose files are in `folder`. It has read a test line correctly."""
    characters = json.loads((folder / CHARACTERS).read_bytes())
    detection, recognition = (
        open_session(folder / name, threads=threads, optimise=True) for name in (DETECTION, RECOGNITION)
    )
    reader = TextReader(Detector(detection), Recogniser(recognition, characters))
    _check(reader)
    return reader


def _check(reader: TextReader) -> None:
    """Wrong weights or a dictionary that is off by one raise nothing, and only misread."""
    picture = Image.new("RGB", (192, 64), "white")
    ImageDraw.Draw(picture).text((12, 18), CHECK_TEXT, "black", ImageFont.load_default(22))
    try:
        text = reader.read(np.asarray(picture)).text
    except (IndexError, ValueError) as error:
        raise ModelError("The text reader's graphs and dictionary do not belong together.") from error
    if text != CHECK_TEXT:
        raise ModelError(f"The text reader failed its self-check: it read {CHECK_TEXT!r} as {text!r}.")
