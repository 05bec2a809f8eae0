"""Everything that commands write to stderr. Answers alone go to stdout."""

import logging
import sys
from typing import TYPE_CHECKING

from vlm_pipeline.errors import Notice, as_flag, log, spell
from vlm_pipeline.options.model import ModelOptions

if TYPE_CHECKING:
    from vlm_pipeline.pool import Models


def say(message: object) -> None:
    print(spell(message, as_flag), file=sys.stderr, flush=True)


class _NoticePrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.msg if isinstance(record.msg, Notice) else self.format(record))


def print_notices() -> None:
    """Have `notify` print as `say` does."""
    log.handlers = [_NoticePrinter()]


def open_models(options: ModelOptions) -> "Models":
    """Return a command's models, which close when it ends. Each loads on first need, showing any download."""
    from vlm_pipeline.pool import Models

    return Models(options)
