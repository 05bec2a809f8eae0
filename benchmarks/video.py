"""Speed and memory of captioning still footage: python -m benchmarks.video [--minutes 60] [VIDEO...]. Linux only.

The footage is a fixed view with sensor noise and a clock, which a small figure crosses once. Ten seconds of it are
encoded as MPEG-4, and their packets are repeated. Other codecs cost more to decode, so add files of your own.

Each row is a whole `model.caption` on a loaded model. CPU time is that of this process and its workers. Memory is
flat if the long video leaves them where the short one did.
"""

import argparse
import math
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from time import perf_counter

import cv2

import vlm_pipeline as vp
from benchmarks.report import machine, table
from tests.images.footage import record, with_clock, with_figure, with_noise
from vlm_pipeline.images import scenes
from vlm_pipeline.samples import SAMPLES

LOOP_SECONDS = 10


def packets(path):
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_FORMAT, -1])
    while capture.grab():
        yield capture.retrieve()[1], capture.get(cv2.CAP_PROP_LRF_HAS_KEY_FRAME)


def loops(folder, height, rate):
    """Return the packets of the empty view, and of the figure's crossing."""
    room = cv2.resize(cv2.imread(str(SAMPLES / "rocket.jpg")), (height * 16 // 9, height))
    rooms = [with_noise(room, 2) for _ in range(7)]

    def empty(seconds):
        return with_clock(rooms[round(seconds * rate) % len(rooms)], seconds, (height // 30, height // 14))

    def visited(seconds):
        return with_figure(empty(seconds), height * (2 + seconds) / 20, height // 3, height // 10)

    quiet = list(packets(record(folder / "loop.avi", LOOP_SECONDS, empty, rate)))
    return quiet, list(packets(record(folder / "loop.avi", LOOP_SECONDS // 2, visited, rate)))


def footage(folder, height, rate, lengths):
    """Yield a video of each length in minutes."""
    quiet, visit = loops(folder, height, rate)
    for minutes in lengths:
        path = folder / f"{height}p{rate}-{minutes}min.avi"
        codec, size = cv2.VideoWriter.fourcc(*"mp4v"), (height * 16 // 9, height)
        writer = cv2.VideoWriter(str(path), cv2.CAP_FFMPEG, codec, rate, size, [cv2.VIDEOWRITER_PROP_RAW_VIDEO, 1])
        half = quiet * (30 * minutes // LOOP_SECONDS)
        for packet, is_key in (half + visit + half)[: 60 * minutes * rate]:
            writer.set(cv2.VIDEOWRITER_PROP_KEY_FLAG, is_key)
            writer.write(packet)
        writer.release()
        yield path


def workers():
    found = []
    for children in Path("/proc/self/task").glob("*/children"):
        with suppress(OSError):  # The thread has ended.
            found += children.read_text().split()
    return found


def cpu_seconds():
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in ["self", *workers()])
    return sum(int(ticks) for stat in stats for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid):
    """It is 0 for a process that has ended."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) // 1024
    return 0


def measure(model, path):
    cpu_before, started = cpu_seconds(), perf_counter()
    decoder_peak = 0
    with ThreadPoolExecutor(1) as pool:
        captioning = pool.submit(lambda: list(model.caption(path)))
        while wait([captioning], timeout=0.5).not_done:  # An idle worker ends, so it is watched meanwhile.
            decoder_peak = max([decoder_peak, *map(peak_megabytes, workers())])
    rows = captioning.result()
    cpu, wall, length = cpu_seconds() - cpu_before, perf_counter() - started, rows[-1]["end"]
    assert all("caption" in row for row in rows), rows
    peaks = f"{peak_megabytes('self')}, {decoder_peak}"
    figures = [Path(path).name, len(rows), f"{cpu:.1f}", f"{length / cpu:.0f}", f"{length / wall:.0f}", peaks]
    print(*figures, file=sys.stderr)
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("videos", nargs="*")
    parser.add_argument("--minutes", type=int, default=60)
    parser.add_argument("--model", default="smolvlm-256m")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    scenes._MIN_CACHED_BYTES = math.inf  # Otherwise a second run would skip the decoding of your own files.
    with tempfile.TemporaryDirectory() as folder, vp.load(arguments.model, threads=arguments.threads) as model:
        rows = [measure(model, path) for path in footage(Path(folder), 360, 10, (2, arguments.minutes))]
        rows += [measure(model, path) for path in footage(Path(folder), 1080, 25, (3, 10))]
        rows += [measure(model, path) for path in arguments.videos]
    print(machine())
    speeds = ["Times real time, by CPU", "By the clock"]
    print(table(["Video", "Scenes", "CPU seconds", *speeds, "Peak MB: model, decoder"], rows))


if __name__ == "__main__":
    main()
