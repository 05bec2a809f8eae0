"""Whether a run's memory stays flat, and whether starting and resuming cost in proportion to the job. Linux only.

python -m benchmarks.batch_scale [--only images|rows] [--images 100 1000] [--rows 50000 500000]

`images` captions distinct pictures with real weights. `rows` times the real command around a model that answers at
once, so that only the runner's own work is measured. Exits 1 if a check fails.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.contenders import THREADS, TOKENS
from benchmarks.report import machine, resident_megabytes, table
from tests.runs.commands import MODEL, ROOT, command
from vlm_pipeline.samples import SAMPLES

MAX_MEMORY_GROWTH = 0.10
MAX_COST_PER_ROW = 1.5  # in the large job, against the small one
MISSING_ROWS = 100


def write_distinct_pictures(folder, count):
    """Crops of the samples in many sizes, so that no cache can answer for them."""
    random = np.random.default_rng(0)
    photos = [Image.open(SAMPLES / name).convert("RGB") for name in ("chelsea.png", "coffee.png", "rocket.jpg")]
    for number in range(count):
        photo = photos[number % len(photos)]
        margins = random.uniform(0, 0.2, 4) * (photo.size * 2)
        box = (*margins[:2], *(photo.size - margins[2:]))
        photo.resize(tuple(random.integers(480, 1600, 2)), box=box).save(folder / f"{number:05}.jpg")


def wait_for(process, is_reached):
    while not is_reached():
        if process.poll() is not None:
            sys.exit(f"The run ended early, with status {process.returncode}.")
        time.sleep(0.02)


def measure_images(folder, counts, model):
    # More than are counted, so that the last reading is of a run at full load, as the first is.
    write_distinct_pictures(folder, counts[-1] + 32)
    output = folder / "out.jsonl"
    output.touch()
    flags = ["--model", model, *f"--detail low --threads {THREADS} --max-new-tokens {TOKENS}".split()]
    rows = []
    caption = [sys.executable, "-m", "vlm_pipeline.ui.cli", "caption", folder, "-o", output, *flags]
    with subprocess.Popen(caption) as run:
        for count in counts:
            wait_for(run, lambda count=count: output.read_bytes().count(b"\n") >= count)
            rows.append([f"{count:,}", *(round(resident_megabytes(run.pid, peak)) for peak in (False, True))])
        run.kill()
    growth = rows[-1][1] / rows[0][1] - 1
    print(table(["Images", "Resident, MB", "Peak, MB"], rows), f"\nGrowth: {growth:+.1%}\n", sep="\n")
    return growth <= MAX_MEMORY_GROWTH and b'"error"' not in output.read_bytes()


def measure_job(folder, count):
    """Seconds and peak MB until the first row of a new job, and of whole resumed runs that lack a few rows."""
    folder.mkdir()
    (folder / MODEL).write_bytes(b"weights")
    (folder / "pictures").mkdir()
    for number in range(100):
        Image.new("RGB", (8, 8)).save(folder / "pictures" / f"{number}.png")

    def write(name, numbers, **more):
        with (folder / name).open("w") as file:
            for number in numbers:
                record = {"id": number, "query": f"What is in {number}?", "image": f"pictures/{number % 100}.png"}
                print(json.dumps(record | more), file=file)

    def start():
        arguments = "--input-file", "in.jsonl", "-o", "out.jsonl"
        # The answers repeat their row's number, which the text reader would look for in the picture.
        environment = os.environ | {"PYTHONPATH": str(ROOT), "VLM_TEXT_READER": "off"}
        return time.perf_counter(), subprocess.Popen(command("batch", *arguments), cwd=folder, env=environment)

    write("in.jsonl", range(count))
    output = folder / "out.jsonl"
    started, run = start()
    with run:
        wait_for(run, lambda: output.exists() and output.stat().st_size)
        starting = time.perf_counter() - started, resident_megabytes(run.pid, peak=True)
        run.kill()

    def resume():
        # Out of order, so that the run has to sort the file too.
        write("out.jsonl", reversed(range(MISSING_ROWS, count)), output="A sentence about what the picture shows. " * 3)
        started, run = start()
        _, status, usage = os.wait4(run.pid, 0)
        cost = time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e6
        with output.open("rb") as file:
            if status or [json.loads(line)["id"] for line in file] != list(range(count)):
                sys.exit("The resumed run did not end with each row once, in order.")
        return cost

    # The first time, the store lacks the rows and has to take them in, as it does once after an upgrade.
    return *starting, *resume(), *resume()


def measure_rows(folder, counts):
    costs = [measure_job(folder / str(count), count) for count in counts]
    rows = [[f"{count:,}", *(f"{each:.1f}" for each in cost)] for count, cost in zip(counts, costs, strict=True)]
    print(table(["Rows", "Start, s", "Start, MB", "Import, s", "Import, MB", "Resume, s", "Resume, MB"], rows))
    allowed = MAX_COST_PER_ROW * counts[-1] / counts[0]
    return all(large / small <= allowed for small, large in zip(*costs, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["images", "rows"])
    parser.add_argument("--model", default="smolvlm-256m")
    parser.add_argument("--images", type=int, nargs=2, default=[100, 1000])
    parser.add_argument("--rows", type=int, nargs=2, default=[50_000, 500_000])
    arguments = parser.parse_args()
    parts = {"images": partial(measure_images, model=arguments.model), "rows": measure_rows}
    print(machine())
    failed = []
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            if not parts[name](Path(folder), getattr(arguments, name)):
                failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
