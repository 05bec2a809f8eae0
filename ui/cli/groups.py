"""Turns groups of options into flags, so that no command lists them by hand."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field
from typing import Annotated, Any, get_origin

import typer

from vlm_pipeline.errors import as_flag, spell
from vlm_pipeline.options.fields import Options, declared
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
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
            given = {key: arguments.pop(f"{name}__{key}") for key in declared(group)}
            built[name] = group.of({key: value for key, value in given.items() if value is not None})
        command(**arguments, **built)

    own = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in groups]
    flags = [_parameter(name, each) for name, group in groups.items() for each in declared(group).values()]
    flags.sort(key=lambda each: each.name.split("__")[1] in declared(RockchipOptions))
    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return run


@functools.cache
def _parameter(prefix: str, option: Field[Any]) -> inspect.Parameter:
    kind: Any = option.type
    default = option.default
    names = option.metadata["flags"] or (as_flag(option.name),)
    if kind is Any or get_origin(kind) is tuple:
        # With a metavar the group parses one string; without, the flag repeats.
        kind, default = (str if option.metadata["metavar"] else list[str]), None
    elif default is True and not option.metadata["flags"]:
        names = (f"{names[0]}/--no-{names[0][2:]}",)
    panels = (title for base, title in PANELS.items() if option.name in declared(base))
    info = typer.Option(
        *names,
        help=spell(option.metadata["help"], as_flag),
        metavar=option.metadata["metavar"],
        rich_help_panel=next(panels, None),
    )
    return inspect.Parameter(
        f"{prefix}__{option.name}",
        inspect.Parameter.KEYWORD_ONLY,
        default=default,
        annotation=Annotated[kind | None, info],
    )
