"""Everything that commands write to stderr. Answers alone go to stdout."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from vlm_pipeline.errors import as_flag, spell
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runtime.progress import terminal_progress

if TYPE_CHECKING:
    from vlm_pipeline.pipeline import Pipeline


def say(message: object) -> None:
    print(spell(message, as_flag), file=sys.stderr, flush=True)


@contextmanager
def open_pipeline(options: ModelOptions) -> Iterator["Pipeline"]:
    """Load a model, showing any download or conversion."""
    from vlm_pipeline.pipeline import Pipeline

    with terminal_progress() as progress:
        pipeline = Pipeline.load(options, progress)
    with closing(pipeline):
        yield pipeline
