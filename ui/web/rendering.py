"""State as HTML. Every value passes through the templates' escaping, so that text stays text."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from gradio.utils import get_upload_folder
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from vlm_pipeline.answers import Answer
from vlm_pipeline.errors import spell
from vlm_pipeline.ui.web.settings import as_control

HERE = Path(__file__).parent
_CUT_SHORT = {
    "length": "Cut off by the token limit or the context. Raise “Max new tokens” for more.",
    "repetition": "Stopped, because it kept repeating itself. Try a “Repeat penalty” of 1.1.",
}


def render(part: str, **values: Any) -> str:
    """`part` is a macro of parts.html."""
    html = str(getattr(_TEMPLATES.get_template("parts.html").module, part)(**values))
    return html.replace("@", "&#64;")  # Gradio gives "@children" a meaning


def for_page(message: str) -> str:
    """Without the server's folders, and with settings in place of flags."""
    return re.sub(re.escape(get_upload_folder()) + r"(?:[/\\][0-9a-f]+)*[/\\]", "", spell(message, as_control))


def _notes(answer: Answer) -> list[str]:
    notes = [*map(for_page, answer.notes), _CUT_SHORT.get(answer.finish_reason)]
    if answer.probability is not None:
        notes.append(f"Probability among the choices: {answer.probability:.0%}")
    return [note for note in notes if note]


_TEMPLATES = Environment(
    loader=FileSystemLoader(HERE),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= {"for_page": for_page, "notes": _notes, "asdict": asdict}
