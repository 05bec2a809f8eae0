"""What is found for one field."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from vlm_pipeline.answers import FieldSource


class Said(NamedTuple):
    """The model's answer in its own words."""

    text: str
    confidence: float | None


@dataclass(frozen=True)
class FieldValue:
    value: Any  # as JSON has it; None if it is absent
    source: FieldSource | None = None
    doubt: str = ""  # why someone should look at it, in a sentence
    confidence: float | None = None
