"""How time grows with tiles, streams and context, and how near the hardware's limits each stage runs.

python -m benchmarks.scaling [--model NAME] [--chart FILE.png]
"""

import argparse
from pathlib import Path

import vlm_pipeline as vp
from benchmarks.contenders import CHECKPOINTS, THREADS
from benchmarks.limits import VIEW_OPERATIONS, DecoderWork, bandwidth, int8_peak
from benchmarks.report import machine, table
from vlm_pipeline.diagnostics.bench import Bench
from vlm_pipeline.options.image import ImageOptions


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
    parser.add_argument("--model", default="smolvlm-500m", choices=CHECKPOINTS)
    arguments = parser.parse_args()
    with vp.load(arguments.model, threads=THREADS) as model:
        bench = Bench(model.pipeline, arguments.repeats)
        list(bench.run())
        tiled = {
            views: list(bench.image(ImageOptions(detail="high", max_image_tokens=64 * views)))
            for views in (1, 5, 7, 13)
        }
        texts = {5 * numbers: list(bench.text(numbers)) for numbers in (16, 100, 400)}
        streams = {count: bench.streams(count).median for count in (1, 2, 4, 8, 16)}
    series = {
        ("Views", "Seconds for 32 tokens"): {views: figures[-1].median for views, figures in tiled.items()},
        ("Streams", "Tokens a second, all streams"): streams,
        ("Context", "Prefill, tokens a second"): {length: figures[0].median for length, figures in texts.items()},
        ("Context", "Decode, tokens a second"): {length: figures[1].median for length, figures in texts.items()},
    }
    print(machine())
    for (x_label, y_label), points in series.items():
        print(table([x_label, *points], [[y_label, *(f"{value:.4g}" for value in points.values())]]), end="\n\n")
    work, peak, memory = DecoderWork.of(arguments.model), int8_peak(), bandwidth()
    stages = [
        ("Encoder, one view", VIEW_OPERATIONS / tiled[1][0].median, peak, "G int8 operations/s"),
        ("Encoder, 13 views", 13 * VIEW_OPERATIONS / tiled[13][0].median, peak, "G int8 operations/s"),
        ("Prefill, 80 tokens", work.layer_operations * texts[80][0].median, peak, "G int8 operations/s"),
        ("Decode, one stream", work.step_bytes * texts[80][1].median, memory, "GB/s"),
    ]
    rows = [
        [name, f"{got / 1e9:.0f}", f"{most / 1e9:.0f} {unit}", f"{got / most:.0%}"] for name, got, most, unit in stages
    ]
    print(table(["Stage", "Reaches", "Measured limit", "Share"], rows))
    if arguments.chart:
        draw(series, arguments.chart)


if __name__ == "__main__":
    main()
