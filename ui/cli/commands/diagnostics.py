"""`vlm doctor` and `vlm bench`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError, as_flag
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.cli.console import say


def doctor(
    model: ModelOptions,
    self_test: Annotated[
        bool, typer.Option("--self-test", help="On a board: try an .rkllm --model, and print a report for a bug.")
    ] = False,
    compare_encoder: Annotated[
        Path | None, typer.Option(help="In the self-test, a second encoder to compare with --vision-encoder.")
    ] = None,
) -> None:
    """Check the CPU, GPU and NPU, and say how to fix what is wrong."""
    from vlm_pipeline.diagnostics.doctor import examine
    from vlm_pipeline.diagnostics.rkllm_self_test import SelfTest
    from vlm_pipeline.models.store.combinations import apply_saved

    unused = [name for name in model.changed() if name not in ("lib", "rkllm_version")]
    if not self_test and (unused or compare_encoder):
        raise InputError(f"{as_flag([*unused, 'compare_encoder'][0])} applies to the self-test. Add --self-test.")
    model = apply_saved(model)
    findings = list(examine(model.rockchip))
    print(*findings, sep="\n", flush=True)
    if self_test:
        experiments = SelfTest(model, compare_encoder)
        print()
        for line in experiments.report():
            print(line, flush=True)
    if any(finding.is_problem for finding in findings):
        raise typer.Exit(1)


def bench(
    model: ModelOptions,
    repeats: Annotated[int, typer.Option(min=1, help="Runs behind each figure.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as a JSON list.")] = False,
) -> None:
    """Measure a model on this machine."""
    from vlm_pipeline.diagnostics.bench import Bench
    from vlm_pipeline.pool import Models

    with Models(model) as models:
        pipeline = models.pipeline
        say(f"{pipeline.name}: median and range of {repeats} runs. Close other programs for steady figures.")
        figures = Bench(pipeline, repeats).run()
        if as_json:
            print(json.dumps([asdict(figure) for figure in figures]))
            return
        for figure in figures:
            form = ".2f" if figure.unit == "s" else ".0f"
            spread = f"({figure.least:{form}} to {figure.most:{form}})"
            print(f"{figure.name:40}{figure.median:8{form}} {figure.unit:9}{spread}", flush=True)
