"""Search and keywords, beside transformers: python -m benchmarks.search DATA [--parts finding glance keywords scale]

DATA holds captions/, whose items have `captions` and `objects`, and other photos in photos/ and vqa/images/photo/.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from time import perf_counter, process_time
from unittest.mock import patch

import numpy as np
from PIL import Image

import vlm_pipeline as vp
from benchmarks.quality import items_of
from benchmarks.report import machine, table
from vlm_pipeline.images.reading import read_page
from vlm_pipeline.models.catalogue import ALIASES
from vlm_pipeline.models.text_reader import load_text_reader
from vlm_pipeline.tasks.search.index_file import IndexFile
from vlm_pipeline.tasks.search.queries import ENOUGH_PIXELS

PHOTOS, LARGE_PHOTOS, MANY, BATCH = 120, 32, 500_000, 8
# Prints a warm search's seconds and the peak memory, and then one bare pass over as many float32 vectors.
MEASURE = """
import statistics, sys, timeit, numpy as np, vlm_pipeline as vp
from benchmarks.report import resident_megabytes
with vp.Index(sys.argv[1]) as index:
    print(statistics.median(timeit.repeat(lambda: index.search("red bus in traffic"), number=1, repeat=15)))
print(resident_megabytes(peak=True))
vectors, query = np.ones((int(sys.argv[2]), 768), np.float32), np.ones(768, np.float32)
print(statistics.median(timeit.repeat(lambda: vectors @ query, number=1, repeat=15)))
"""


class Transformers:
    def __init__(self):
        from transformers import AutoModel, AutoProcessor

        self.model, self.processor = (each.from_pretrained(ALIASES["siglip2"]) for each in (AutoModel, AutoProcessor))

    def embed(self, items, encode):
        import torch

        with torch.inference_mode():
            vectors = torch.cat([encode(items[at : at + BATCH]).pooler_output for at in range(0, len(items), BATCH)])
        return (vectors / vectors.norm(dim=1, keepdim=True)).numpy()

    def pictures(self, paths):
        def encode(batch):
            images = [Image.open(path).convert("RGB") for path in batch]
            return self.model.get_image_features(**self.processor(images=images, return_tensors="pt"))

        return self.embed(paths, encode)

    def texts(self, texts):
        settings = {"padding": "max_length", "max_length": 64, "return_tensors": "pt"}
        lowered = [text.lower() for text in texts]
        return self.embed(lowered, lambda batch: self.model.get_text_features(**self.processor(text=batch, **settings)))


def photos(data):
    """The captioned ones first."""
    named = [data / "captions" / item["image"] for item in items_of(data / "captions")]
    others = sorted([*(data / "photos").glob("*.jpg"), *(data / "vqa/images/photo").glob("*.jpg")])
    return [
        path.absolute() for path in (*named, *(each for each in others if each.name not in {one.name for one in named}))
    ][:PHOTOS]


def timed(work):
    started = perf_counter()
    return work(), perf_counter() - started


@patch.dict(os.environ, VLM_TEXT_READER="off")
def indexed(index, files):
    """Without reading print, as the peer does not."""
    return index.update(files)


def finding(data, folder):
    paths, texts, peer = photos(data), [item["captions"][0] for item in items_of(data / "captions")], Transformers()
    large = [folder / f"{at}.jpg" for at in range(LARGE_PHOTOS)]
    for path, source in zip(large, paths, strict=False):
        grain = np.random.default_rng(0).integers(-6, 7, (3000, 4000, 1))  # or the files would be unusually small
        Image.fromarray(
            (Image.open(source).convert("RGB").resize((4000, 3000)) + grain).clip(0, 255).astype("u1")
        ).save(path, quality=92)
    peer.pictures(paths[:BATCH])
    for name, files in (("12 MP JPEGs", large), ("small photos", paths)):
        index = vp.Index(folder / f"{name}.sqlite")
        (_, ours), (vectors, theirs) = timed(lambda: indexed(index, files)), timed(lambda: peer.pictures(files))  # noqa: B023
        yield (
            f"Indexing {len(files)} {name}",
            f"{ours:.1f} s with loading, against {theirs:.1f} s without: {theirs / ours:.1f}x",
        )
    with index:
        ours = np.mean(
            [index.search(text, limit=1)[0]["path"] == str(path) for text, path in zip(texts, paths, strict=False)]
        )
    theirs = np.mean((peer.texts(texts) @ vectors.T).argmax(axis=1) == np.arange(len(texts)))
    yield f"Right photo first, of {len(paths)}", f"{ours:.3f}, against {theirs:.3f}"


def glance(data, folder):
    reader = load_text_reader()
    plain = [path for path in photos(data) if not reader.has_print(read_page(path, 1, ENOUGH_PIXELS).rgb)]
    seconds = {}
    for switch in ("off", "on"):
        with patch.dict(os.environ, VLM_TEXT_READER=switch), vp.Index(folder / f"reader-{switch}.sqlite") as index:
            index.update(plain[:1])
            started = process_time()
            index.update(plain)
            seconds[switch] = process_time() - started
    yield f"Processor time added for {len(plain)} photos without print", f"{seconds['on'] / seconds['off'] - 1:+.0%}"


def keywords(data, folder):
    items = items_of(data / "captions")
    names = folder / "names.txt"
    if not names.exists():
        names.write_text("\n".join(sorted({name for item in items for name in item["objects"]})))
    with vp.load() as model:
        rows, seconds = timed(
            lambda: list(model.caption([data / "captions" / item["image"] for item in items], keywords=names))
        )
    pairs = [(set(row["keywords"]), set(item["objects"])) for row, item in zip(rows, items, strict=True)]
    score = 2 * sum(len(ours & true) for ours, true in pairs) / sum(len(ours) + len(true) for ours, true in pairs)
    yield (
        f"Keywords among {len(names.read_text().splitlines())} names",
        f"F1 {score:.3f}; {seconds:.0f} s with captions",
    )


def scale(data, folder):
    vp.Index(path := folder / "many.sqlite").update(photos(data)[:1])
    rng = np.random.default_rng(0)
    with closing(IndexFile(path)) as file, file.transaction() as sql:
        sql.executemany(
            "INSERT INTO files VALUES (?, ?, '/', 1, 1, '', NULL, 0)",
            ((at, b"/%d.jpg" % at) for at in range(2, MANY + 1)),
        )
        sql.executemany(
            "INSERT INTO vectors VALUES (NULL, ?, 0, NULL, NULL, 2, 0.0005, ?)",
            ((at, rng.bytes(768)) for at in range(2, MANY + 1)),
        )
    warm, memory, bare = map(float, subprocess.check_output([sys.executable, "-c", MEASURE, path, str(MANY)]).split())
    command = [sys.executable, "-m", "vlm_pipeline.ui.cli", "search", "red bus", "--index", path]
    whole = median(timed(lambda: subprocess.check_output(command))[1] for _ in range(3))
    yield (
        f"A warm search of {MANY:,}",
        f"{1000 * warm:.0f} ms, against {1000 * bare:.0f} ms for a bare pass; {memory:.0f} MB",
    )
    yield "The whole command", f"{whole:.1f} s"


PARTS = {part.__name__: part for part in (finding, glance, keywords, scale)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--names", type=Path, help="the keywords to choose from. Default: all that the items have")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.names:
            Path(folder, "names.txt").write_bytes(arguments.names.read_bytes())
        rows = [row for part in arguments.parts for row in PARTS[part](arguments.data, Path(folder))]
    print(machine(), table(["", "Result"], rows), sep="\n")


if __name__ == "__main__":
    main()
