"""How time grows with tiles, streams and context, and how near the hardware's limits each stage runs.

python -m benchmarks.scaling [--chart FILE.png]
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from timeit import repeat

import numpy as np

import vlm_pipeline as vp
from benchmarks.contenders import THREADS
from benchmarks.report import machine, table
from vlm_pipeline.diagnostics.bench import Bench
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.runtime.graph import Graph
from vlm_pipeline.runtime.sessions import open_session

# Operations, counting a multiply-add as two, in SmolVLM-256M.
VIEW_OPERATIONS = 12 * (2 * 1024 * 768 * (4 * 768 + 2 * 3072) + 4 * 1024 * 1024 * 768)
TOKEN_OPERATIONS = 30 * 2 * 576 * (960 + 576 + 3 * 1536)


def int8_peak():
    """Operations a second in ONNX Runtime's integer product, at the best of a few large shapes."""

    def rate(rows, inner, columns):
        with tempfile.TemporaryDirectory() as folder:
            with Graph(Path(folder) / "peak.onnx") as graph:
                x, weights = graph.input("x", np.uint8, [rows, inner]), np.ones((inner, columns), np.int8)
                graph.output(graph.contrib("MatMulIntegerToFloat", x, weights, 1.0, 1.0), "y", [rows, columns])
            session, feeds = open_session(Path(folder) / "peak.onnx", threads=THREADS), np.ones((rows, inner), np.uint8)
        return 2 * rows * inner * columns / min(repeat(lambda: session.run(None, {"x": feeds}), number=1, repeat=20))

    return max(rate(*shape) for shape in [(1024, 3072, 768), (2048, 2048, 2048), (1024, 4096, 4096)])


def bandwidth():
    """Bytes a second that the threads read from memory."""
    parts = [np.ones(1 << 27, np.float32) for _ in range(THREADS)]
    with ThreadPoolExecutor(THREADS) as pool:
        seconds = min(repeat(lambda: list(pool.map(np.max, parts)), number=1, repeat=10))
    return sum(part.nbytes for part in parts) / seconds


def draw(series, path):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(1, len(series), figsize=(11, 3), layout="constrained")
    for plot, ((x_label, y_label), points) in zip(axes, series.items(), strict=True):
        plot.plot(list(points), list(points.values()), marker="o")
        plot.set(xlabel=x_label, title=y_label, ylim=(0, None))
        plot.grid(alpha=0.3)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with vp.load("smolvlm-256m", threads=THREADS) as model:
        bench = Bench(model.pipeline, arguments.repeats)
        list(bench.run())
        tiled = {
            views: list(bench.image(ImageOptions(detail="high", max_image_tokens=64 * views)))
            for views in (1, 5, 7, 13)
        }
        texts = {5 * numbers: list(bench.text(numbers)) for numbers in (16, 100, 400)}
        streams = {count: bench.streams(count).median for count in (1, 2, 4, 8, 16)}
        weights = model.pipeline.decoder.runner.cpu.graph.with_suffix(".data").stat().st_size
    series = {
        ("Views", "Seconds for 32 tokens"): {views: figures[-1].median for views, figures in tiled.items()},
        ("Streams", "Tokens a second, all streams"): streams,
        ("Context", "Prefill, tokens a second"): {length: figures[0].median for length, figures in texts.items()},
        ("Context", "Decode, tokens a second"): {length: figures[1].median for length, figures in texts.items()},
    }
    print(machine())
    for (x_label, y_label), points in series.items():
        print(table([x_label, *points], [[y_label, *(f"{value:.4g}" for value in points.values())]]), end="\n\n")
    peak, memory = int8_peak(), bandwidth()
    stages = [
        ("Encoder, one view", VIEW_OPERATIONS / tiled[1][0].median, peak, "G int8 operations/s"),
        ("Encoder, 13 views", 13 * VIEW_OPERATIONS / tiled[13][0].median, peak, "G int8 operations/s"),
        ("Prefill, 80 tokens", TOKEN_OPERATIONS * texts[80][0].median, peak, "G int8 operations/s"),
        ("Decode, one stream", weights * texts[80][1].median, memory, "GB/s"),
    ]
    rows = [
        [name, f"{got / 1e9:.0f}", f"{most / 1e9:.0f} {unit}", f"{got / most:.0%}"] for name, got, most, unit in stages
    ]
    print(table(["Stage", "Reaches", "Measured limit", "Share"], rows))
    if arguments.chart:
        draw(series, arguments.chart)


if __name__ == "__main__":
    main()
