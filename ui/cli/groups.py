"""Turns groups of options into flags, so that no command lists them by hand."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field, fields
from typing import Annotated, Any, get_origin

import typer

from vlm_pipeline.options.attachments import AttachmentOptions
from vlm_pipeline.options.fields import Options, field_types, flag
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.options.rockchip import RockchipOptions

# The first group that declares a field names its panel in --help.
PANELS: dict[type[Options], str] = {
    RockchipOptions: "Rockchip and exported encoders",
    ModelOptions: "Model",
    ImageOptions: "Image",
    AttachmentOptions: "Image",
    GenerationOptions: "Generation",
}


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter annotated with an `Options` class by one flag for each of its fields.

    A subclass may declare a field again to change its default, help or flags for one command.
    """
    parameters = inspect.signature(command).parameters.values()
    groups = {
        each.name: each.annotation
        for each in parameters
        if isinstance(each.annotation, type) and issubclass(each.annotation, Options)
    }

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        built = {}
        for name, group in groups.items():
            given = {each.name: arguments.pop(f"{name}__{each.name}") for each in fields(group)}
            built[name] = group(**{key: value for key, value in given.items() if value is not None})
        command(**arguments, **built)

    own = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in groups]
    flags = [_parameter(name, group, each) for name, group in groups.items() for each in fields(group)]
    flags.sort(key=lambda each: each.name.split("__")[1] in field_types(RockchipOptions))
    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return run


def _parameter(prefix: str, group: type[Options], declared: Field[Any]) -> inspect.Parameter:
    kind, default = field_types(group)[declared.name], declared.default  # type: ignore[arg-type]
    names = declared.metadata["flags"] or (flag(declared.name),)
    if kind is Any or get_origin(kind) is tuple:
        # With a metavar the group parses one string; without, the flag repeats.
        kind, default = (str if declared.metadata["metavar"] else list[str]), None
    elif default is True and not declared.metadata["flags"]:
        names = (f"{names[0]}/--no-{names[0][2:]}",)
    panels = (title for base, title in PANELS.items() if issubclass(group, base) and declared.name in field_types(base))  # type: ignore[arg-type]
    info = typer.Option(
        *names,
        help=declared.metadata["help"],
        metavar=declared.metadata["metavar"],
        rich_help_panel=next(panels, None),
    )
    return inspect.Parameter(
        f"{prefix}__{declared.name}",
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind | None, info],
    )
