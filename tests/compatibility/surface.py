"""The public surface as a set of lines. `python -m tests.compatibility.surface` prints it, to pin a new release."""

import inspect
import sys
from dataclasses import fields, is_dataclass
from typing import Literal, get_args, get_origin

import typer

import vlm_pipeline as vp
from vlm_pipeline.decoders import rkllm
from vlm_pipeline.ui.cli.app import build_app

# Reached through the public names, and so as public as they are.
RETURNED = {
    "Model.chat()": inspect.signature(vp.Model.chat).return_annotation,
    "Model.stream()": inspect.signature(vp.Model.stream).return_annotation,
    "Answer.timings": next(each.default_factory for each in fields(vp.Answer) if each.name == "timings"),
}
MADE_BY_VLM = ("vp.Model", "rkllm.Run", *RETURNED)


def python_names():
    named = {f"vp.{name}": getattr(vp, name) for name in vp.__all__} | RETURNED
    named |= {f"rkllm.{name}": getattr(rkllm, name) for name in rkllm.__all__}
    for name, thing in named.items():
        yield name
        if isinstance(thing, type) and issubclass(thing, Exception):
            yield from (f"{name} is a {base.__name__}" for base in thing.__mro__[1:-2])
            continue
        if name not in MADE_BY_VLM or is_dataclass(thing):
            yield from _parameters(name, thing)
        for member, value in vars(thing).items() if isinstance(thing, type) else ():
            if not member.startswith("_") or member in ("__enter__", "__iter__"):
                yield f"{name}.{member}"
                if callable(value := getattr(value, "__func__", value)):
                    yield from _parameters(f"{name}.{member}", value)


def _parameters(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({parameter.name}) at {place}"
        if parameter.kind is not parameter.VAR_KEYWORD and parameter.default is not parameter.empty:
            yield f"{name}({parameter.name}) is optional"


def flags():
    root = typer.main.get_command(build_app())
    for command, parsed in {"": root, **root.commands}.items():
        taken = []
        for parameter in parsed.params:
            names = [*parameter.opts, *parameter.secondary_opts]
            if not names[0].startswith("-"):
                names = ["ARGUMENT"]
            if hasattr(parameter, "type_descriptor"):
                kind = parameter.type_descriptor.annotation
                choices = get_args(kind) if get_origin(kind) is Literal else ()
            else:  # docling-core, a test oracle, holds typer below 0.28
                choices = getattr(parameter.type, "choices", ())
            taken += [f"{name}={choice}" for name in names for choice in choices] or names
        yield from (f"vlm {command} {name}" for name in taken)


def surface():
    return {*python_names(), *flags()}


def grouped(lines):
    """One line for each command, to keep the record short."""
    commands = {}
    for line in sorted(lines):
        head, _, flag = line.rpartition(" ") if line.startswith("vlm ") else (line, "", "")
        commands.setdefault(head, []).append(flag)
    return [f"{head}\t{' '.join(taken)}".rstrip("\t") for head, taken in commands.items()]


def ungrouped(text):
    rows = (line.partition("\t") for line in text.splitlines())
    return {f"{head} {flag}" if flag else head for head, _, taken in rows for flag in taken.split(" ")}


if __name__ == "__main__":
    sys.stdout.writelines(f"{line}\n" for line in grouped(surface()))
