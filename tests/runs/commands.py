"""The real command line around a scripted model. `python -m tests.runs.commands` is `vlm`."""

import json
import os
import sys
import time
from pathlib import Path
from unittest.mock import patch

from PIL import Image

from tests.scripted import echo, scripted_pipeline
from vlm_pipeline.pipeline import Pipeline
from vlm_pipeline.ui.cli.app import main

ROOT = Path(__file__).parents[2]
MODEL = "weights.rkllm"  # a run tells such a file by its bytes alone, so any bytes will do


def script(prompt, options):
    """Never finishes an answer that starts with $HANG_AT, though it can be cancelled."""
    words = echo(prompt, options)
    if words[0] == os.environ.get("HANG_AT"):
        while True:
            time.sleep(0.05)
            yield ""
    yield from words


def write_pictures(folder, count):
    """The scripted model starts its caption of picture n with "n,0,0"."""
    Path(folder).mkdir(exist_ok=True)
    for number in range(count):
        Image.new("RGB", (8, 8), (number, 0, 0)).save(Path(folder, f"{number:02}.png"))


def write_records(path, records):
    Path(path).write_text("".join(f"{json.dumps(each, ensure_ascii=False)}\n" for each in records), "utf-8")


def parse_rows(data):
    return with_slashes(json.loads(line) for line in data.split(b"\n")[:-1])


def with_slashes(rows):
    return [
        row | {"path": row["path"].replace(os.sep, "/")} if isinstance(row.get("path"), str) else row for row in rows
    ]


def read_rows(path):
    return parse_rows(Path(path).read_bytes())


def has_rows(path, count):
    return lambda: Path(path).exists() and Path(path).read_bytes().count(b"\n") >= count


def command(*arguments):
    return [sys.executable, "-m", "tests.runs.commands", *map(str, arguments), "--model", MODEL]


if __name__ == "__main__":
    with patch.object(Pipeline, "load", lambda *_: scripted_pipeline(script)):
        main()
