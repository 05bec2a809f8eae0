"""The server's log. Text from a request or a model can neither steer the terminal nor forge a line."""

import logging
from copy import copy

from vlm_pipeline.errors import as_flag, spell

MAX_MESSAGE_CHARACTERS = 4000


class EscapingFormatter(logging.Formatter):
    """Writes each message on one line, with control characters escaped. A traceback follows it, indented."""

    def format(self, record: logging.LogRecord) -> str:
        message = (record.getMessage() if record.args else spell(record.msg, as_flag)).strip()
        if len(message) > MAX_MESSAGE_CHARACTERS:
            message = f"{message[:MAX_MESSAGE_CHARACTERS]}... ({len(message):,} characters)"
        escaped = copy(record)  # other handlers get the same record
        escaped.msg, escaped.args = _escape(message), None
        return "\n    ".join(map(_escape, super().format(escaped).split("\n")))


def log_to_stderr() -> None:
    """Show each request, and the warnings of vlm and of every library, through the escaping formatter."""
    handler = logging.StreamHandler()
    handler.setFormatter(EscapingFormatter("%(asctime)s %(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("vlm").handlers.clear()  # the command line's own printer escapes nothing
    logging.captureWarnings(True)
    logging.getLogger("vlm.server").setLevel(logging.INFO)


def _escape(text: str) -> str:
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)
