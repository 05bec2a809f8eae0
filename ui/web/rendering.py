"""State as HTML. Every value passes through the templates' escaping, so that text stays text."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vlm_pipeline.errors import spell
from vlm_pipeline.ui.web.settings import LABELS

HERE = Path(__file__).parent
FOLDER_PREFIX = "vlm-ui-"
_OWN_FOLDER = re.compile(rf"(?:[A-Za-z]:)?(?:[/\\][^/\\\s]+)*[/\\]{FOLDER_PREFIX}\w+[/\\]\w+(?:[/\\][0-9a-f]+)*[/\\]")
# Remedies that only a command or a program can follow, in the page's terms.
_REWORDED = {
    " or raise [[max_context_len]]": "",
    "a pydantic class, a file, ": "",
    "Give a file, JSON, or": "Give JSON, or",
    ", or name it with [[index]]": " on the server",
    "Caption it, or ask about it with [[video]].": "Send it in Chat.",
}
_CUT_SHORT = {
    "length": "Cut off by the token limit or the context. Raise “Max new tokens” for more.",
    "repetition": "Stopped, because it kept repeating itself. Try a “Repeat penalty” of 1.1.",
}


def render(template: str, macro: str, **values: Any) -> str:
    return str(getattr(_TEMPLATES.get_template(f"{template}.html").module, macro)(**values))


def as_control(option: str, value: str | None) -> str:
    """An option that the page has no control for was given when it was started."""
    if option in LABELS:
        return f"“{LABELS[option]}” {value or ''}".rstrip()
    return {"max_context_len": "the server's context length"}.get(option, f"the server's {option.replace('_', ' ')}")


def for_page(message: object) -> str:
    """Without the server's folders, and with controls in place of flags."""
    text = str(getattr(message, "template", message))
    for remedy, instead in _REWORDED.items():
        text = text.replace(f",{remedy}", instead).replace(remedy, instead)
    return _OWN_FOLDER.sub("", spell(text, as_control))


_TEMPLATES = Environment(
    loader=FileSystemLoader([HERE, HERE / "tabs"]),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {"for_page": for_page, "asdict": asdict}
_TEMPLATES.globals |= {"cut_short": _CUT_SHORT, "labels": LABELS}
