"""Files that really crash or hang their decoders, and functions that misbehave in a worker."""

import os
import time
from itertools import count
from pathlib import Path

import numpy as np

from tests.images.pictures import encode
from vlm_pipeline.runtime.worker_loop import report_progress

_SVG = '<svg xmlns="http://www.w3.org/2000/svg" width="100" height="100">{}</svg>'
CRASHING_SVG = _SVG.format("<g>" * 250 + '<rect width="9" height="9"/>' + "</g>" * 250).encode()
HANGING_SVG = _SVG.format(
    '<filter id="f"><feMorphology radius="40"/></filter><rect width="100" height="100" filter="url(#f)"/>'
).encode()


def endless_pdf(levels=12):
    """Each form draws the next one ten times."""

    def stream(content, keys=""):
        return f"<<{keys}/Length {len(content)}>>\nstream\n{content}\nendstream"

    form = "/Type/XObject/Subtype/Form/BBox[0 0 99 99]"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R/Resources<</XObject<</X 5 0 R>>>>>>",
        stream("/X Do"),
        *(stream("/X Do " * 10, f"{form}/Resources<</XObject<</X {6 + each} 0 R>>>>") for each in range(levels)),
        stream("0 0 9 9 re f", form),
    ]
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF\n".encode()


def endless_jpeg(scans=50_000):
    """A progressive JPEG that repeats its last scan, which takes a few bytes and passes over every pixel."""
    data = encode(np.zeros((1000, 1000), np.uint8), "JPEG", progressive=True)
    return data[:-2] + data[data.rindex(b"\xff\xda") : -2] * scans + data[-2:]


def hold_the_interpreter(marker):
    Path(f"{marker}.part").write_text(str(os.getpid()))
    Path(f"{marker}.part").rename(marker)
    sum(count())


def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)
    return "read"


def work(seconds, reports):
    end = time.process_time() + seconds
    while time.process_time() < end:
        if reports:
            report_progress()
    return "done"


def numbers(log):
    try:
        for number in count():
            Path(log).write_text(str(number))
            yield np.full(4, number)
    finally:
        Path(log).write_text(Path(log).read_text() + " closed")


def crash_after_one():
    yield 1
    os.abort()


def spoil():
    """The next job that asks for its process's number crashes."""
    os.getpid = os.abort


def own_pid():
    return os.getpid()
