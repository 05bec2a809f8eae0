"""vlm beside OpenVINO, llama.cpp and transformers: python -m benchmarks.peers PHOTO_FOLDER [--models NAME...]

Each contender lives in its own process and they take turns on each image, so drift hits all alike.
"""

import argparse
import compileall
import json
import math
import multiprocessing
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter

from benchmarks.contenders import BEAMS, CHECKPOINTS, CONTENDERS, OPENVINO, THREADS, TOKENS, prepare_peer_files
from benchmarks.report import machine, resident_megabytes, spread, table

QUESTION = "Describe this image in detail."
CANDIDATES = {
    "transformers": [{"dtype": dtype} for dtype in ("float32", "bfloat16")],
    "llama.cpp": [{"encoder": kind, "flash": flash} for kind in ("f16", "q8_0") for flash in (True, False)],
}
if OPENVINO.exists():
    CANDIDATES["openvino"] = [{"weights": weights} for weights in ("int8", "fp16")]
HOPELESS = 2  # times slower than another setting; bfloat16 is, on a CPU that lacks it
_contender = None


@dataclass
class Row:
    """Each contender's seconds for an image and its peak MB, and vlm's (text, prompt tokens, new tokens)."""

    beams: int = 1
    together: int = 1
    seconds: dict = field(default_factory=dict)
    peaks: dict = field(default_factory=dict)
    answers: list = field(default_factory=list)

    def add(self, name, seconds, answers):
        print(f"{name}: {seconds:.2f} s, {answers}", file=sys.stderr)
        self.seconds.setdefault(name, []).append(seconds / len(answers))
        if name == "vlm":
            self.answers += answers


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
    return seconds, answers


def _timed_captions(paths):
    started = perf_counter()
    answers = _contender.caption(paths)
    return perf_counter() - started, answers


def _first_row_share(paths):
    started = perf_counter()
    times = [perf_counter() - started for _ in _contender.model.caption(paths)]
    return times[0] / times[-1]


def worker(name, settings, warm_up=()):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _load, (name, settings))
    if warm_up:
        pool.submit(_timed, warm_up, "low", QUESTION, 4).result()
    return pool


def fastest_settings(name, checkpoint, photos):
    fastest, best = None, math.inf
    for settings in CANDIDATES[name]:
        with worker(name, settings | {"checkpoint": checkpoint}) as pool:
            for photo in photos[:2]:
                seconds = pool.submit(_timed, [photo], "low").result()[0]
                print(f"{name} {settings}: {seconds:.2f} s", file=sys.stderr)
                if seconds > HOPELESS * best:
                    break
                if seconds < best:
                    fastest, best = settings, seconds
    return fastest


def warm_answers(settings, photos, detail):
    row = Row()
    with ExitStack() as stack:
        pools = {name: stack.enter_context(worker(name, each, photos[:1])) for name, each in settings.items()}
        for photo in photos[1:]:
            for name, pool in pools.items():
                row.add(name, *pool.submit(_timed, [photo], detail).result())
        row.peaks = {name: pool.submit(resident_megabytes, peak=True).result() for name, pool in pools.items()}
    return row


def many_images(settings, photos, beams):
    """With beams, this is the default captioning job. Each peer tries a few sizes of batch, and keeps the fastest."""
    count = len(photos) - 1
    row = Row(beams, count)
    job = (_timed_captions, photos[1:]) if beams > 1 else (_timed, photos[1:], "low")
    batches = {"transformers": [count], "llama.cpp": [count], "openvino": [1, count], "vlm": [None]}
    for name, each in settings.items():
        tries = []
        for batch in batches[name]:
            more = {"batch": batch} if batch else {}
            with worker(name, each | more | ({"beams": beams} if name == "llama.cpp" else {}), photos[:1]) as pool:
                tries.append((*pool.submit(*job).result(), pool.submit(resident_megabytes, peak=True).result()))
        seconds, answers, row.peaks[name] = min(tries)
        row.add(name, seconds, answers)
    return row


def whole_processes(settings, photos):
    row = Row()
    for photo in photos:
        for name, each in settings.items():
            command = ["benchmarks.contenders", name, json.dumps(each), photo, QUESTION]
            if name == "vlm":
                limits = ["--threads", str(THREADS), "--max-new-tokens", str(TOKENS), "--json"]
                command = ["vlm_pipeline.ui.cli", "ask", "--model", each["model"], *limits, "--image", photo, QUESTION]
            started = perf_counter()
            done = subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True, text=True)
            seconds, answer = perf_counter() - started, json.loads(done.stdout.splitlines()[-1])
            row.add(name, seconds, [(answer["text"], answer["prompt_tokens"], answer["completion_tokens"])])
    return row


def waiting_times(settings, photos):
    with worker("vlm", settings, photos[:1]) as pool:
        first, second = (
            pool.submit(_timed, photos[-1:], "high", each, 1).result()[0] for each in (QUESTION, "Is it day?")
        )
        share = pool.submit(_first_row_share, photos[1:13]).result()
    return (
        f"The first token about a tiled image takes {first:.2f} s, and {second:.2f} s for a second question.\n"
        f"The first of 12 captions comes after {share:.0%} of the run."
    )


def compare(model, tuned, photos, rounds, captions):
    from benchmarks.limits import DecoderWork  # The peers' processes must not load vlm.

    settings = {"vlm": {"model": model}}
    worker("vlm", settings["vlm"], photos[:1]).shutdown()  # A first use compiles the model, which takes more memory.
    settings |= {name: each | {"checkpoint": CHECKPOINTS[model]} for name, each in tuned.items()}
    rows = {
        "Warm answer, one view": warm_answers(settings, photos[: 3 * rounds + 2], "low"),
        "Warm answer, publisher's tiling": warm_answers(settings, photos[: rounds + 1], "high"),
        "Many answers, one view, an image": many_images(settings, photos[: captions + 1], 1),
        "Default captioning, an image": many_images(settings, photos[: captions + 1], BEAMS),
        "Whole process, defaults": whole_processes(settings, photos[-rounds:]),
    }
    work, times, peaks = DecoderWork.of(model), [], []
    for name, row in rows.items():
        ours, *peers = map(statistics.median, row.seconds.values())
        limit = statistics.mean(work.least_seconds(*counts, row.beams, row.together) for _, *counts in row.answers)
        times.append([name, f"{limit:.2f}", *map(spread, row.seconds.values()), f"{min(peers) / ours:.2f}x"])
        if row.peaks:
            peaks.append([name, *map(round, row.peaks.values())])
    print(table([f"{model}, seconds", "Limit", *settings, "Against the fastest peer"], times), end="\n\n")
    print(table(["Peak MB", *settings], peaks), waiting_times(settings["vlm"], photos), sep="\n", flush=True)


def main():
    from benchmarks.limits import bandwidth, int8_peak

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of at least 24 JPEG photographs")
    parser.add_argument("--models", nargs="+", default=list(CHECKPOINTS), choices=CHECKPOINTS)
    parser.add_argument("--rounds", type=int, default=3, help="images for each of the slow rows")
    parser.add_argument("--captions", type=int, default=12, choices=range(4, 23), metavar="4..22")
    arguments = parser.parse_args()
    photos = sorted(arguments.photos.glob("*.jpg"))[:24]
    # pip gives the peers their bytecode, and would give it to vlm's wheel. A checkout may have none.
    for package in ("vlm_pipeline", "encoders", "ui"):
        compileall.compile_dir(Path(__file__).parent.parent / package, quiet=1)
    print(f"The limits are {int8_peak() / 1e9:.0f} G int8 operations and {bandwidth() / 1e9:.1f} GB a second.")
    for model in arguments.models:
        prepare_peer_files(CHECKPOINTS[model])
    tuned = {name: fastest_settings(name, CHECKPOINTS[arguments.models[0]], photos) for name in CANDIDATES}
    print(machine(), tuned, sep="\n")
    for model in arguments.models:
        compare(model, tuned, photos, arguments.rounds, arguments.captions)


if __name__ == "__main__":
    main()
