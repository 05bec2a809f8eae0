"""vlm beside transformers and llama.cpp: python -m benchmarks.peers PHOTO_FOLDER

Each contender lives in its own process and they take turns on each image, so drift hits all alike.
"""

import argparse
import json
import math
import multiprocessing
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter

from benchmarks.contenders import CONTENDERS, OPENVINO, THREADS, TOKENS, prepare_peer_files
from benchmarks.report import machine, resident_megabytes, spread, table

QUESTION = "Describe this image in detail."
CANDIDATES = {
    "transformers": [{"dtype": dtype} for dtype in ("float32", "bfloat16")],
    "llama.cpp": [{"encoder": kind, "flash": flash} for kind in ("f16", "q8_0") for flash in (True, False)],
}
if OPENVINO.exists():
    CANDIDATES["openvino"] = [{"weights": weights} for weights in ("int8", "fp16")]
HOPELESS = 3  # times slower than another setting; bfloat16 is, on a CPU that lacks it
_contender = None


def _load(name, settings):
    global _contender
    _contender = CONTENDERS.get(name, name)(**settings)


def timed_answers(*arguments):
    started = perf_counter()
    answers = _contender.answer(*arguments)
    return perf_counter() - started, answers


def _timed(paths, detail, question=QUESTION, tokens=TOKENS):
    seconds, answers = timed_answers(paths, question, detail, tokens)
    assert all(count == tokens for _, _, count in answers), f"not all answers had {tokens} tokens: {answers}"
    return seconds, answers[0][1]


def worker(name, settings, warm_up=()):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load, (name, settings))
    if warm_up:
        pool.submit(_timed, warm_up, "low").result()
    return pool


def fastest_settings(name, photos):
    fastest, best = None, math.inf
    for settings in CANDIDATES[name]:
        with worker(name, settings) as pool:
            for photo in photos[:3]:
                seconds = pool.submit(_timed, [photo], "low").result()[0]
                print(f"{name} {settings}: {seconds:.2f} s", file=sys.stderr)
                if seconds > HOPELESS * best:
                    break
                if seconds < best:
                    fastest, best = settings, seconds
    return fastest


def warm_answers(settings, photos, detail):
    seconds = {name: [] for name in settings}
    with ExitStack() as stack:
        pools = {name: stack.enter_context(worker(name, each, photos[:1])) for name, each in settings.items()}
        for photo in photos[1:]:
            results = {name: pool.submit(_timed, [photo], detail).result() for name, pool in pools.items()}
            print(photo.name, detail, "(seconds, prompt tokens)", results, file=sys.stderr)
            for name, (taken, _) in results.items():
                seconds[name].append(taken)
        peaks = {name: round(pool.submit(resident_megabytes, peak=True).result()) for name, pool in pools.items()}
    print(f"Peak resident MB at {detail} detail: {peaks}")
    return seconds


def captioning(settings, photos):
    def seconds(name, batch):
        with worker(name, settings[name] | ({"batch": batch} if batch else {}), photos[:2]) as pool:
            taken = pool.submit(_timed, photos[2:], "low").result()[0] / len(photos[2:])
            peak = pool.submit(resident_megabytes, peak=True).result()
        print(f"{name}, batch {batch}: {taken:.3f} s an image, peak {peak:.0f} MB", file=sys.stderr)
        return taken

    count = len(photos[2:])
    batches = {"transformers": {4, count // 2, count}, "llama.cpp": {count}, "openvino": {1, count // 2}, "vlm": {None}}
    return {name: [min(seconds(name, batch) for batch in batches[name])] for name in settings}


def whole_processes(settings, photos):
    def command(name, photo):
        if name != "vlm":
            return ["benchmarks.contenders", name, json.dumps(settings[name]), photo, QUESTION]
        limits = ["--threads", str(THREADS), "--max-new-tokens", str(TOKENS)]
        return ["vlm_pipeline.ui.cli", "ask", "--model", "smolvlm-256m", *limits, "--image", photo, QUESTION]

    seconds = {name: [] for name in settings}
    for photo in photos:
        for name in settings:
            started = perf_counter()
            subprocess.run([sys.executable, "-m", *command(name, photo)], check=True, capture_output=True)
            seconds[name].append(perf_counter() - started)
    return seconds


def second_questions(photos):
    with worker("vlm", {}, photos[:1]) as pool:
        pairs = [
            [pool.submit(_timed, [photo], "high", question, 1).result()[0] for question in (QUESTION, "Is it day?")]
            for photo in photos[1:]
        ]
    first, second = zip(*pairs, strict=True)
    ratio = statistics.median(first) / statistics.median(second)
    return f"First token at high detail: {spread(first)} s, then {spread(second, 3)} s: {ratio:.0f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of at least 24 JPEG photographs")
    parser.add_argument("--rounds", type=int, default=3, help="images for each of the slow rows")
    parser.add_argument("--captions", type=int, default=22, choices=range(4, 23), metavar="4..22")
    arguments = parser.parse_args()
    photos, rounds = sorted(arguments.photos.glob("*.jpg"))[:24], arguments.rounds
    prepare_peer_files()
    settings = {"vlm": {}} | {name: fastest_settings(name, photos) for name in CANDIDATES}
    print(machine(), settings, sep="\n")
    results = {
        "Warm answer, one view": warm_answers(settings, photos[: 3 * rounds + 1], "low"),
        "Warm answer, publisher's tiling": warm_answers(settings, photos[: rounds + 1], "high"),
        "Captioning, one view, an image": captioning(settings, photos[: arguments.captions + 2]),
        "Whole process, defaults": whole_processes(settings, photos[-rounds:]),
    }
    rows = []
    for work, seconds in results.items():
        ours, *peers = map(statistics.median, seconds.values())
        rows.append([work, *map(spread, seconds.values()), f"{min(peers) / ours:.1f}x"])
    print(
        table(["Seconds", *settings, "Against the fastest peer"], rows),
        second_questions(photos[: rounds + 1]),
        sep="\n",
    )


if __name__ == "__main__":
    main()
