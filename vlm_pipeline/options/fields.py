"""How options are declared, checked and read from keywords."""

import difflib
import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import cache
from numbers import Integral, Real
from os import PathLike, fspath
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Self, TypeVar, Union, get_args, get_origin, get_type_hints

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.paths import expand_home

T = TypeVar("T")


def _text(value: Any) -> str:
    return fspath(value) if isinstance(value, PathLike) else str(value)  # a page or a mask may come as a number


_SCALARS: dict[type, tuple[Callable[[Any], bool], Callable[[Any], Any], str]] = {
    bool: (lambda value: value is True or value is False, bool, "True or False"),
    str: (lambda value: isinstance(value, str | Integral | PathLike), _text, "text"),
    Path: (lambda value: isinstance(value, str | PathLike), expand_home, "a path"),
}


def option(
    default: T,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    metavar: str | None = None,
    flags: tuple[str, ...] = (),
    also: type | None = None,
) -> T:
    """Declare an option. Its flag, keyword, request field and check are all made from this.

    Args:
        default: Its value when it is not given.
        help: A sentence or two for `--help` and for editors.
        low: The least value of a number.
        high: The greatest value of a number.
        metavar: What `--help` calls its value.
        flags: Its flags, in place of the one that is made from its name.
        also: Another type that Python callers may give for text, such as `int` for a page.
    """
    metadata = {"help": help, "low": low, "high": high, "metavar": metavar, "flags": flags, "also": also}
    return field(default=default, metadata=metadata)


@cache
def _own_fields(group: type) -> dict[str, Field[Any]]:
    """With each `type` resolved, less its `| None`."""
    found = {each.name: copy(each) for each in fields(group)}
    for name, hint in get_type_hints(group).items():
        kinds = [kind for kind in get_args(hint) if kind is not type(None)]
        found[name].type = kinds[0] if get_origin(hint) in (Union, UnionType) and len(kinds) == 1 else hint
    return found


def declared(group: type) -> dict[str, Field[Any]]:
    """A group's options by name, with those of the groups that it holds."""
    parts = (declared(type(f.default)) if is_dataclass(f.default) else {f.name: f} for f in _own_fields(group).values())
    return {name: each for part in parts for name, each in part.items()}


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options that checks choices, types and bounds when it is made."""

    def __post_init__(self) -> None:
        for name, each in _own_fields(type(self)).items():  # type: ignore[arg-type]
            if (value := getattr(self, name)) is not None or each.default is not None:
                self._store(name, _checked(name, value, each.type, each.metadata))

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From those of the keywords that are its own."""
        inner = {each.name: each.default.of(keywords) for each in fields(cls) if isinstance(each.default, Options)}
        return cls(**{each.name: keywords[each.name] for each in fields(cls) if each.name in keywords} | inner)

    def as_keywords(self) -> dict[str, Any]:
        parts = (each.as_keywords() if isinstance(each, Options) else {name: each} for name, each in vars(self).items())
        return {name: value for part in parts for name, value in part.items()}

    def changed(self) -> dict[str, Any]:
        """The keywords that differ from their defaults."""
        known = declared(type(self))
        return {name: value for name, value in self.as_keywords().items() if value != known[name].default}

    def _store(self, name: str, value: object) -> None:
        """Replace a field by its canonical form, in `__post_init__`."""
        object.__setattr__(self, name, value)


def _checked(name: str, value: Any, kind: Any, metadata: Mapping[str, Any]) -> Any:
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise InputError(f"[[{name}]] cannot be {value!r}. Use one of: {', '.join(get_args(kind))}.")
    if kind in _SCALARS:
        is_valid, convert, noun = _SCALARS[kind]
        if not is_valid(value):
            raise InputError(f"[[{name}]] cannot be {value!r:.80}. Give {noun}.")
        return convert(value)
    if kind not in (int, float):
        return value
    low, high = metadata.get("low"), metadata.get("high")
    is_number = isinstance(value, Integral) or (kind is float and isinstance(value, Real) and math.isfinite(value))
    if not is_number or (low is not None and value < low) or (high is not None and value > high):
        bounds = (f" from {low}" if low is not None else "") + (f" up to {high}" if high is not None else "")
        noun = "a whole number" if kind is int else "a number"
        raise InputError(f"[[{name}]] cannot be {value!r}. Give {noun}{bounds}.")
    return value


def from_keywords(keywords: Mapping[str, Any], *groups: type[Options], arguments: Sequence[str] = ()) -> list[Any]:
    """One instance of each group, filled from `keywords`.

    A keyword that no group knows is an error, which suggests the closest option or one of the call's own `arguments`.
    """
    known = [name for group in groups for name in declared(group)]
    for name in keywords:
        if name not in known:
            closest = difflib.get_close_matches(name, [*known, *arguments], n=1)
            hint = f"Did you mean {closest[0]}?" if closest else f"Known here: {', '.join(known)}."
            raise InputError(f"Unknown option {name!r}. {hint}")
    return [group.of(keywords) for group in groups]
