"""`vlm doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import flag
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.ui.cli.groups import expand_options

app = typer.Typer()


@app.command()
@expand_options
def doctor(
    model: ModelOptions,
    self_test: Annotated[
        bool,
        typer.Option("--self-test", help="On a board: try an .rkllm --model, and print a report for a bug."),
    ] = False,
    compare_encoder: Annotated[
        Path | None, typer.Option(help="In the self-test, a second encoder to compare with --vision-encoder.")
    ] = None,
) -> None:
    """Check the CPU, the GPU providers and any Rockchip NPU, and say how to fix what is wrong."""
    from vlm_pipeline.diagnostics.doctor import examine
    from vlm_pipeline.diagnostics.rkllm_self_test import SelfTest
    from vlm_pipeline.models.store.combinations import apply_saved

    unused = [name for name in model.changed() if name not in ("lib", "rkllm_version")]
    if not self_test and (unused or compare_encoder):
        raise InputError(f"{flag([*unused, 'compare_encoder'][0])} applies to the self-test. Add --self-test.")
    model = apply_saved(model)
    findings = list(examine(model))
    print(*findings, sep="\n", flush=True)
    if self_test:
        experiments = SelfTest(model, compare_encoder)
        print()
        for line in experiments.report():
            print(line, flush=True)
    if any(finding.is_problem for finding in findings):
        raise typer.Exit(1)
