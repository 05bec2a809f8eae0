"""How options are declared, checked and read from keywords."""

import difflib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from types import UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from vlm_pipeline.errors import InputError

T = TypeVar("T")


def option(
    default: T,
    help: str,
    *,
    low: float | None = None,
    high: float | None = None,
    metavar: str | None = None,
    flags: tuple[str, ...] = (),
) -> T:
    """A field with help text and inclusive bounds. `flags` replaces the flag made from its name."""
    metadata = {"help": help, "low": low, "high": high, "metavar": metavar, "flags": flags}
    return field(default=default, metadata=metadata)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@cache
def field_types(group: type) -> dict[str, Any]:
    """Each field's annotation, less its `| None`."""
    types = get_type_hints(group)
    for name, hint in types.items():
        if get_origin(hint) in (Union, UnionType):
            kinds = [kind for kind in get_args(hint) if kind is not type(None)]
            types[name] = kinds[0] if len(kinds) == 1 else hint
    return types


@dataclass(frozen=True, kw_only=True)
class Options:
    """A group of options that checks choices, number types and bounds when it is made."""

    def __post_init__(self) -> None:
        types = field_types(type(self))  # type: ignore[arg-type]
        for declared in fields(self):
            value = getattr(self, declared.name)
            if value is not None or declared.default is not None:
                _check(declared.name, value, types[declared.name], declared.metadata)

    def changed(self, group: "type[Options] | None" = None) -> Iterator[str]:
        """Names of the options that differ from their defaults, among those that `group` declares."""
        return (each.name for each in fields(group or self) if getattr(self, each.name) != each.default)

    def _store(self, name: str, value: object) -> None:
        """Replace a field by its canonical form, in `__post_init__`."""
        object.__setattr__(self, name, value)


def _check(name: str, value: Any, kind: Any, metadata: Mapping[str, Any]) -> None:
    if get_origin(kind) is Literal and value not in get_args(kind):
        raise InputError(f"{flag(name)} cannot be {value!r}. Use one of: {', '.join(get_args(kind))}.")
    if kind not in (int, float):
        return
    low, high = metadata.get("low"), metadata.get("high")
    is_number = isinstance(value, Integral) or (kind is float and isinstance(value, Real) and math.isfinite(value))
    if not is_number or (low is not None and value < low) or (high is not None and value > high):
        bounds = (f" from {low}" if low is not None else "") + (f" up to {high}" if high is not None else "")
        noun = "a whole number" if kind is int else "a number"
        raise InputError(f"{flag(name)} cannot be {value!r}. Give {noun}{bounds}.")


def from_keywords(keywords: Mapping[str, Any], *groups: type[Options]) -> list[Any]:
    """One instance of each group, filled from `keywords`. A keyword that no group knows is an error."""
    known = [each.name for group in groups for each in fields(group)]
    for name in keywords:
        if name not in known:
            closest = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {closest[0]}?" if closest else f"Known here: {', '.join(known)}."
            raise InputError(f"Unknown option {name!r}. {hint}")
    return [
        group(**{each.name: keywords[each.name] for each in fields(group) if each.name in keywords}) for group in groups
    ]
