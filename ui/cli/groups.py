"""Turns groups of options into flags, so that no command lists them by hand."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import Field
from typing import Annotated, Any, get_args, get_origin

import typer

from vlm_pipeline.errors import as_flag, spell
from vlm_pipeline.options.fields import Options, declared
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.image import AttachmentOptions, ImageOptions
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.options.rockchip import RockchipOptions

# The first group that declares a field names its panel in --help-all.
PANELS: dict[type[Options], str] = {
    RockchipOptions: "Rockchip and exported encoders",
    ModelOptions: "Model",
    ImageOptions: "Image",
    AttachmentOptions: "Image",
    GenerationOptions: "Generation",
}


class Only:
    """Marks the options of a group that a command takes."""

    def __init__(self, *names: str) -> None:
        self.names = names


def expand_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter annotated with an `Options` class by one flag for each of its fields.

    `Annotated[ModelOptions, Only("threads")]` takes only some of a group's options.
    A subclass may declare a field again to change its default, help or flags for one command.
    """
    parameters = inspect.signature(command).parameters.values()
    groups = {each.name: found for each in parameters if (found := _group_of(each.annotation))}

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        built = {}
        for name, (group, options) in groups.items():
            given = {each.name: arguments.pop(f"{name}__{each.name}") for each in options}
            built[name] = group.of({key: value for key, value in given.items() if value is not None})
        command(**arguments, **built)

    own = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters if each.name not in groups]
    flags = [_parameter(name, each) for name, (_, options) in groups.items() for each in options]
    flags.sort(key=lambda each: each.name.split("__")[1] in declared(RockchipOptions))
    run.__signature__ = inspect.Signature([*own, *flags])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in (*own, *flags)}
    return run


def _group_of(annotation: Any) -> tuple[type[Options], list[Field[Any]]] | None:
    """Return the group that a parameter stands for and those of its options that become flags, if it is a group."""
    group, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    if not (isinstance(group, type) and issubclass(group, Options)):
        return None
    options = declared(group)
    return group, [options[name] for name in (marks[0].names if marks else options)]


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
