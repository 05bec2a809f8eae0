"""A conversation as the text of one run.

The runtime takes one message at a time and wraps it in the template. It has no assistant role, so
earlier turns that it does not hold are written inside that message, with the markup between them.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from vlm_pipeline.decoders.rkllm.packing import c_text
from vlm_pipeline.decoders.rkllm.profile import Profile
from vlm_pipeline.errors import InputError
from vlm_pipeline.messages import Message, PromptImage, images_in
from vlm_pipeline.options.generation import GenerationOptions

PLACEHOLDER = "<image>"
BYTES_PER_TOKEN = 4  # the runtime has no call that counts tokens
_PLAIN_NEXT_TURN = "\n\nAssistant: {}\n\nUser: "
_CONTROL_TAG = re.compile(
    r"<(?=(?:/?(?:image|img)|video|audio|unk|IMG_CONTEXT|end_of_utterance|fake_token_around_image|global-img"
    r"|[|｜][^\s<>]+[|｜])>)"
)

History = tuple[tuple[str, tuple[str | bytes, ...]], ...]


@dataclass(frozen=True)
class RunInput:
    text: str
    images: tuple[PromptImage, ...]

    @property
    def estimated_tokens(self) -> int:
        return estimate_tokens(self.text) + sum(image.views.tokens for image in self.images)


@dataclass(frozen=True, kw_only=True)
class Script:
    """Two ways to send one request: all of it, or its last message if the runtime holds `earlier`."""

    system: str
    whole: RunInput
    last: RunInput
    last_is_tool: bool
    earlier: History
    seen: History
    notes: tuple[str, ...]


def estimate_tokens(text: str) -> int:
    return -(-len(c_text(text)) // BYTES_PER_TOKEN)


def with_answer(seen: History, answer: str) -> History:
    return (*seen, *_history([Message("assistant", (answer,))]))


def write_script(
    messages: Sequence[Message], options: GenerationOptions, profile: Profile, keep_history: bool
) -> Script:
    systems = [message for message in messages if message.role == "system"]
    turns = [message for message in messages if message.role != "system"]
    if not turns or turns[-1].role == "assistant":
        raise InputError("The RKLLM runtime can only answer a user's or a tool's message. End with one.")
    if any(images_in([message for message in messages if message.role in ("system", "assistant")])):
        raise InputError("The RKLLM runtime takes images only from the user. Move the image to such a message.")
    notes = []
    if not keep_history and any(message.role == "assistant" for message in turns):
        turns = turns[max(at for at, message in enumerate(turns) if message.role == "assistant") + 1 :]
        notes.append("Earlier turns were not shown to the model, because of [[keep_history=False]].")
    if instruction := _format_instruction(options):
        turns[-1] = replace(turns[-1], parts=(*turns[-1].parts, instruction))
    if any(_CONTROL_TAG.search(_own_text(message)) for message in (*systems, *turns)):
        notes.append("A zero-width space was put into text that the runtime would take for a control token.")
    system = "\n\n".join(map(_text, systems))
    whole = _replay(turns, profile.template.next_turn if profile.template else _PLAIN_NEXT_TURN)
    if profile.template is None and (system or len(turns) > 1):
        whole, system = f"{system}\n\n{whole}" if system else whole, ""
        notes.append(
            "This model's chat markup is not known, so a system prompt, or turns that the runtime "
            "no longer holds, go in as plain text. A [[family]] with a template avoids that."
        )
    c_text(system)
    seen = _history([*systems, *turns])
    return Script(
        system=system,
        whole=RunInput(whole, tuple(images_in(turns))),
        last=RunInput(_text(turns[-1]), tuple(images_in(turns[-1:]))),
        last_is_tool=turns[-1].role == "tool",
        earlier=seen[:-1],
        seen=seen,
        notes=tuple(notes),
    )


def _replay(turns: Sequence[Message], next_turn: str) -> str:
    if len(turns) == 1:
        return _text(turns[0])
    pieces = []
    for is_answer, group in groupby(turns, lambda message: message.role == "assistant"):
        text = "\n".join(
            f"<tool_response>\n{_text(each)}\n</tool_response>" if each.role == "tool" else _text(each)
            for each in group
        )
        pieces.append(next_turn.format(text) if is_answer else text)
    return "".join(pieces)


def _text(message: Message) -> str:
    # Neighbouring texts are joined first, since a tag could be split between them.
    return "".join(
        _CONTROL_TAG.sub("<\u200b", "".join(map(str, parts))) if is_text else PLACEHOLDER * len(list(parts))
        for is_text, parts in groupby(message.parts, lambda part: isinstance(part, str))
    )


def _own_text(message: Message) -> str:
    return "".join(part for part in message.parts if isinstance(part, str))


def _history(messages: Sequence[Message]) -> History:
    return tuple(
        (message.role, (_own_text(message).strip(),))
        if message.role == "assistant"
        else (message.role, tuple(part if isinstance(part, str) else part.key for part in message.parts))
        for message in messages
    )


def _format_instruction(options: GenerationOptions) -> str:
    if options.choices:
        return f"\nAnswer with exactly one of: {', '.join(options.choices)}."
    if options.regex is not None:
        return f"\nAnswer only with text that matches this regular expression: {options.regex}"
    if options.schema is not None:
        return f"\nAnswer only with JSON that fits this schema: {json.dumps(options.schema, ensure_ascii=False)}"
    return ""
