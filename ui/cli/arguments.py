"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.model import DEFAULT_MODEL
from vlm_pipeline.storage.text import read_text

ModelArgument = Annotated[str | None, typer.Argument(help=f"The model. Default: {DEFAULT_MODEL}.", metavar="MODEL")]
ModelFlag = Annotated[str | None, typer.Option("--model", "-m", help="The model, as for other commands.")]
PromptFlag = Annotated[str | None, typer.Option("--prompt", help="The prompt.")]
PromptFile = Annotated[Path | None, typer.Option("--prompt-file", help="Read the prompt from this file.")]


def one_model(argument: str | None, flag: str | None) -> str:
    if argument and flag and flag not in (argument, DEFAULT_MODEL):
        raise InputError(f"Two models were named: {argument} and {flag}. Give one.")
    return argument or flag or DEFAULT_MODEL


def one_prompt(*texts: str | None, file: Path | None) -> str | None:
    """The prompt, if it was given in one way. A file's last line break is the editor's, not the prompt's."""
    given = [text for text in texts if text is not None]
    if len(given) + (file is not None) > 1:
        raise InputError("The prompt was given twice. Use one of the argument, --prompt and --prompt-file.")
    return read_text(file).removesuffix("\n") if file else next(iter(given), None)
