"""How an answer is written."""

from dataclasses import dataclass
from typing import Any

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option
from vlm_pipeline.options.schema import parse_schema


@dataclass(frozen=True, kw_only=True)
class GenerationOptions(Options):
    max_new_tokens: int = option(1024, "Stop after this many tokens, or when the context is full.", low=1)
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
        None, 'Answer in JSON: a JSON Schema file, inline JSON, or "name, total float".', metavar="SCHEMA"
    )
    choices: tuple[str, ...] = option((), "Answer with one of these.", metavar="A,B,C")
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
        if self.schema is not None:
            if self.choices:
                raise InputError("[[schema]] and [[choices]] both shape the answer. Give only one.")
            self._store("schema", parse_schema(self.schema))
