"""The working tree beside earlier commits: python -m benchmarks.revisions PHOTO_FOLDER COMMIT...

Each stays loaded in a process of its own. They take turns on each photo, so a machine's drift meets all alike.
"""

import argparse
import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from benchmarks.contenders import FILES
from benchmarks.peers import QUESTION
from benchmarks.report import machine, spread, table

ROOT = Path(__file__).resolve().parent.parent
# Only the public interface, which every commit has. The crop keeps each image out of the caches.
WORKER = """
import json, sys, time, vlm_pipeline
from concurrent.futures import ThreadPoolExecutor
from PIL import Image

model = vlm_pipeline.load("smolvlm-256m", threads=2, device="cpu")
for turn, line in enumerate(sys.stdin):
    paths, question, detail = json.loads(line)
    images = [Image.open(path).convert("RGB") for path in paths]
    images = [image.crop((turn % 64, 0, *image.size)) for image in images]
    options, started = {"detail": detail, "max_new_tokens": 32}, time.perf_counter()
    with ThreadPoolExecutor(len(images)) as pool:
        list(pool.map(lambda image: model.ask(question, [image], **options), images))
    print(time.perf_counter() - started, flush=True)
"""
JOBS = {"One view": (1, "low", 40), "Tiled": (1, "high", 6), "Eight at once": (8, "low", 8)}  # photos, detail, rounds


def checkout(commit):
    if not (folder := FILES / "commits" / commit).exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "--quiet", commit], check=True)
    return folder


def start(folder):
    env = os.environ | {"PYTHONPATH": str(folder), "VLM_HOME": str(folder / ".cache" / "vlm")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", WORKER], cwd=folder, env=env, text=True, **pipes)


def seconds(worker, photos, detail):
    print(json.dumps([list(map(str, photos)), QUESTION, detail]), file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEG photographs")
    parser.add_argument("commits", nargs="+")
    arguments, random, rows = parser.parse_args(), np.random.default_rng(0), []
    photos = sorted(arguments.photos.resolve().glob("*.jpg"))
    with ExitStack() as stack:
        workers = [stack.enter_context(start(folder)) for folder in (ROOT, *map(checkout, arguments.commits))]
        for worker in workers:
            seconds(worker, photos[:2], "low")
        for name, (count, detail, rounds) in JOBS.items():
            times = np.empty((rounds, len(workers)))
            for row in times:
                chosen = random.choice(photos, count, replace=False)
                for at in random.permutation(len(workers)):
                    row[at] = seconds(workers[at], chosen, detail)
            rows.append([name, spread(times[:, 0]), *(spread(each / times[:, 0]) for each in times.T[1:])])
    print(machine())
    print(table(["SmolVLM-256M", "Seconds", *(f"Speed-up over {each}" for each in arguments.commits)], rows))


if __name__ == "__main__":
    main()
