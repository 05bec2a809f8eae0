"""Everything that commands write to stderr. Answers alone go to stdout."""

import logging
import sys

from vlm_pipeline.errors import Notice, as_flag, log, spell


def say(message: object) -> None:
    print(spell(message, as_flag), file=sys.stderr, flush=True)


class _NoticePrinter(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.msg if isinstance(record.msg, Notice) else self.format(record))


def print_notices() -> None:
    """Have `notify` print as `say` does."""
    log.handlers = [_NoticePrinter()]
