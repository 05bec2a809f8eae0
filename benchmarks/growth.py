"""Time and memory at a usual size and at ten times it: python -m benchmarks.growth. Linux only.

Each job runs in a fresh process. Memory is the rise of its peak over what the loaded model already took.
"""

import base64
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import cv2
import numpy as np
from PIL import Image

import vlm_pipeline as vp
from benchmarks.contenders import THREADS
from benchmarks.report import machine, resident_megabytes, table
from tests.ui.server.serving import image, picture, running, text_of
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runs.inputs.jsonl import read_records
from vlm_pipeline.samples import SAMPLES

BRIEF = {"max_new_tokens": 1}


def cats(count):
    return [np.roll(vp.read_image(SAMPLES / "chelsea.png"), shift, axis=1) for shift in range(1, count + 1)]


def megapixels(model, folder, count):
    side = round((count * 1e6) ** 0.5)
    Image.fromarray(cats(1)[0]).resize((side, side)).save(folder / "large.jpg")
    return lambda: model.ask("What?", [folder / "large.jpg"], **BRIEF)


def pages(model, folder, count):
    first, *rest = map(Image.fromarray, cats(count))
    first.save(folder / "pages.pdf", save_all=True, append_images=rest)
    return lambda: model.ask("What?", [folder / "pages.pdf"], detail="low", **BRIEF)


def frames(model, folder, count):
    writer = cv2.VideoWriter(str(folder / "clip.mp4"), cv2.VideoWriter.fourcc(*"mp4v"), 25, (450, 300))
    for frame in cats(200):
        writer.write(np.ascontiguousarray(frame[:, :450]))
    writer.release()
    return lambda: model.ask("What?", video=folder / "clip.mp4", frames=count, **BRIEF)


def prompt_tokens(model, folder, count):
    return lambda: model.ask("word " * count, **BRIEF)


def schema_levels(model, folder, count):
    schema = {"type": "boolean"}
    for _ in range(count // 2):  # an object and its properties are a level each
        schema = {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}
    return lambda: model.ask("Answer in JSON.", schema=schema)


def line_kilobytes(model, folder, count):
    (folder / "in.jsonl").write_text(json.dumps({"query": "word " * 200 * count}))
    return lambda: list(read_records(folder / "in.jsonl"))


def serving(model, send):
    def job():
        with running(model.pipeline, ImageOptions(detail="low")) as server:
            server.http.timeout = None
            send(server)

    return job


def request_images(model, folder, count):
    parts = [image(picture((shade, 0, 0))) for shade in range(count)]
    return serving(model, lambda server: text_of(server.chat(*parts, "What?", max_tokens=1)))


def body_megabytes(model, folder, count):
    padding = base64.b64encode(bytes(750_000 * count)).decode()
    return serving(model, lambda server: text_of(server.chat("Hi", padding=padding, max_tokens=1)))


def queued_requests(model, folder, count):
    def send(server):
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda number: text_of(server.chat(f"Count from {number}.", max_tokens=8)), range(count)))

    return serving(model, send)


USUAL_SIZES = {
    megapixels: 12,
    pages: 1,
    frames: 1,
    request_images: 1,
    prompt_tokens: 200,
    line_kilobytes: 800,
    schema_levels: 6,
    body_megabytes: 6,
    queued_requests: 8,
}


def measure(prepare, size):
    with vp.load("smolvlm-256m", threads=THREADS) as model, tempfile.TemporaryDirectory() as folder:
        model.ask("Ready?", [SAMPLES / "rocket.jpg"], **BRIEF)
        job = prepare(model, Path(folder), size)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before, started = resident_megabytes(peak=True), perf_counter()
        job()
        return perf_counter() - started, resident_megabytes(peak=True) - before


def main():
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for prepare, usual in USUAL_SIZES.items():
            seconds, memory = zip(*pool.map(measure, [prepare] * 2, (usual, 10 * usual)), strict=True)
            name = prepare.__name__.replace("_", " ").capitalize()
            rows.append(
                [name, f"{usual}, {10 * usual}", "{:.3g}, {:.3g}".format(*seconds), "{:.0f}, {:.0f}".format(*memory)]
            )
            print(*rows[-1], sep="; ", file=sys.stderr)
    print(machine(), table(["Job", "Sizes", "Seconds", "Added MB"], rows), sep="\n")


if __name__ == "__main__":
    main()
