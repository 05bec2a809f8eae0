"""How an answer is written."""

from dataclasses import dataclass, replace
from typing import Any, Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option
from vlm_pipeline.options.schema import parse_schema

MAX_BEAMS = 16
MAX_STOPS = 256  # each is looked for after every token, on the thread that all requests share
MAX_STOP_CHARACTERS = 1000
MAX_REGEX_CHARACTERS = 100_000
_NOT_BEAMS = {
    "sampling",
    "temperature",
    "repeat_penalty",
    "frequency_penalty",
    "presence_penalty",
    "schema",
    "choices",
    "draft",
}


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Options):
    max_new_tokens: int = option(1024, "Stop after this many tokens, or when the context is full.", low=1)
    sampling: Literal["greedy", "publisher"] = option(
        "greedy", "publisher: start from the temperature and filters that the model's publisher advises."
    )
    beams: int | None = option(
        None, "Beam search over this many answers. Default: 1, or the style's.", low=1, high=MAX_BEAMS
    )
    temperature: float = option(0.0, "0 always takes the likeliest token.", low=0)
    top_k: int = option(0, "Sample among this many tokens; 0 is all.", low=0)
    top_p: float = option(1.0, "Sample among the tokens that make up this probability.", low=0, high=1)
    min_p: float = option(0.0, "Drop tokens below this share of the likeliest.", low=0, high=1)
    repeat_penalty: float = option(1.0, "Above 1 discourages recent tokens.", low=0.01)
    frequency_penalty: float = option(0.0, "Lower a token's logit for each use.", low=-2, high=2)
    presence_penalty: float = option(0.0, "Lower a token's logit once used.", low=-2, high=2)
    mirostat: int = option(0, "Mirostat version; 0 is off.", low=0, high=2)
    mirostat_tau: float = option(5.0, "Mirostat's target surprise, in bits.", low=0)
    mirostat_eta: float = option(0.1, "Mirostat's learning rate.", low=0)
    seed: int | None = option(None, "Make sampling repeatable.")
    stop: tuple[str, ...] = option((), "End the answer before this text. Repeatable.")
    schema: Any = option(
        None, 'Answer in JSON: receipt, invoice, a JSON Schema, or "name, total float".', metavar="SCHEMA"
    )
    choices: tuple[str, ...] = option((), "Answer with one of these.", metavar="A,B,C")
    regex: str | None = option(None, "Answer with text that matches this regular expression.")
    extraction: Literal["auto", "per-field", "joint"] = option(
        "auto", "Ask one question for each field of a schema, or for all the JSON at once."
    )
    date_order: Literal["day-first", "month-first"] | None = option(
        None, "How a schema's date field reads 01/02/2024. Default: as the document's country does."
    )
    answer_start: str = option("", "Begin the answer with this text, and let the model go on.")
    draft: str = option("", "Text that the answer is likely to repeat. It changes only how soon the answer comes.")
    logprobs: int | None = option(
        None, "Give each token's log-probability, and this many alternatives.", low=0, high=20
    )
    enable_thinking: bool = option(False, "Let a reasoning model think before it answers.")
    skip_special_token: bool = option(True, "Leave control tokens out of the text.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._store("stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        if isinstance(self.choices, str):
            self._store("choices", [choice.strip() for choice in self.choices.split(",")])
        self._store("choices", tuple(dict.fromkeys(self.choices or ())))
        if not all(isinstance(text, str) and text for text in (*self.stop, *self.choices)):
            raise InputError("[[stop]] and [[choices]] take text that is not empty. Remove the empty entry.")
        if len(self.stop) > MAX_STOPS or any(len(text) > MAX_STOP_CHARACTERS for text in self.stop):
            raise InputError(
                f"[[stop]] takes up to {MAX_STOPS} texts of {MAX_STOP_CHARACTERS:,} characters. Give fewer or shorter."
            )
        if self.regex and len(self.regex) > MAX_REGEX_CHARACTERS:
            raise InputError(f"[[regex]] is over the limit of {MAX_REGEX_CHARACTERS:,} characters. Shorten it.")
        shaping = [name for name in ("schema", "choices", "regex") if name in self.changed()]
        if len(shaping) > 1:
            raise InputError(f"[[{shaping[0]}]] and [[{shaping[1]}]] both shape the answer. Give only one.")
        if self.answer_start and (self.schema is not None or self.choices or self.enable_thinking):
            raise InputError("[[answer_start]] leaves no room for a schema, choices or thoughts. Give only one.")
        if (self.beams or 1) > 1 and (clash := next((name for name in self.changed() if name in _NOT_BEAMS), None)):
            raise InputError(
                f"Beam search takes the likeliest text, so [[{clash}]] cannot apply. Drop it, or [[beams]]."
            )
        if self.schema is not None:
            self._store("schema", parse_schema(self.schema))
        elif unused := next((name for name in ("extraction", "date_order") if name in self.changed()), None):
            raise InputError(f"[[{unused}]] applies to the fields of a schema. Add [[schema]], or drop it.")

    @property
    def is_constrained(self) -> bool:
        return self.schema is not None or bool(self.choices) or self.regex is not None

    def unconstrained(self) -> "GenerationOptions":
        return replace(self, schema=None, choices=(), regex=None, extraction="auto", date_order=None)

    @property
    def allows_beams(self) -> bool:
        return not _NOT_BEAMS & self.changed().keys()
