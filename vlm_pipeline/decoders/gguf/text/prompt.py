"""From messages to token ids, with places for the rows of each image."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vlm_pipeline.decoders.gguf.text.tokenizer import MAX_TEXT_CHARACTERS, Tokenizer, check_length, well_formed
from vlm_pipeline.encoders.base import Views
from vlm_pipeline.errors import ContextOverflowError, InputError, ModelError
from vlm_pipeline.messages import Message, Prompt, PromptImage, RawPrompt, ToolFormat, images_in

if TYPE_CHECKING:
    from vlm_pipeline.decoders.gguf.text.chat_template import ChatTemplate

IMAGE_ROW = -1
MAX_PARTS = 10_000  # messages, and the texts and images in them

_SURROGATES = range(0xD800, 0xE000)
_PIECE_CHARACTERS = 1 << 14
_HOPELESS = 4  # contexts; a template may leave out text, such as earlier thoughts
_PROBE = "Qx7probe"


def tool_format_of(template: str) -> ToolFormat | None:
    """Return how a chat template has tools called, or None if it takes none."""
    if "tools" not in template or "<tool_call>" not in template:
        return None
    return "xml" if "<function=" in template else "json"


class PromptBuilder:
    """Safe to share between threads."""

    def __init__(self, metadata: Mapping[str, Any], tokenizer: Tokenizer, context: int = MAX_TEXT_CHARACTERS) -> None:
        self._tokenizer, self._context = tokenizer, context
        self._source = str(metadata.get("tokenizer.chat_template") or "")
        self.tool_format = tool_format_of(self._source)

    def tokenize(self, prompt: Prompt, *, enable_thinking: bool) -> NDArray[np.int32]:
        """Token ids, with `IMAGE_ROW` for each embedding row in the order of `images_in(prompt)`."""
        if not isinstance(prompt, RawPrompt):
            tokens = self._with_bos(self._chat(prompt, enable_thinking))
        elif enable_thinking:
            raise InputError(
                "[[enable_thinking]] is a switch of the chat template, which a raw prompt skips. Remove it."
            )
        elif isinstance(prompt.content, str):
            self._refuse_hopeless(prompt.content)
            tokens = self._with_bos(self._tokenizer.encode(prompt.content, special=True))
        elif isinstance(prompt.content, np.ndarray):
            tokens = [IMAGE_ROW] * len(prompt.content)
        else:
            tokens = self._checked_ids(prompt.content)
        if not tokens:
            raise InputError("The prompt is empty. Give the model something to continue.")
        return np.array(tokens, dtype=np.int32)

    def _refuse_hopeless(self, text: str) -> None:
        """Tokenising takes hundreds of bytes for each character, so a long text is first counted in pieces."""
        check_length(len(text))
        tokens = 0
        for end in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            tokens += len(self._tokenizer.encode(text[end - _PIECE_CHARACTERS : end], special=True))
            if tokens > _HOPELESS * self._context:
                raise ContextOverflowError(tokens * len(text) // end, self._context)

    def _with_bos(self, tokens: list[int]) -> list[int]:
        first = self._tokenizer.first_token
        return tokens if first is None or tokens[:1] == [first] else [first, *tokens]

    def _checked_ids(self, tokens: Sequence[int]) -> list[int]:
        size = self._tokenizer.size
        for token in tokens:
            if not isinstance(token, int | np.integer) or not 0 <= token < size:
                raise InputError(f"{token!r} is not a token id of this model. Give ids from 0 to {size - 1}.")
        return list(tokens)

    def _chat(self, messages: Sequence[Message], enable_thinking: bool) -> list[int]:
        _check_size(messages)
        messages = _with_one_system_message(messages, self._takes_later_system_message)
        texts = (part for each in messages for part in (*each.parts, *map(repr, (*each.calls, *each.tools))))
        self._refuse_hopeless("".join(part for part in texts if isinstance(part, str)))
        images = [image.views for image in images_in(messages)]
        markers = self._markers(images)
        escaper = _MarkerEscaper({*markers, *(views.placeholder for views in images)})
        text = self._render(messages, escaper, enable_thinking)
        ordinary = frozenset(self._tokenizer.user_defined.keys() - markers)
        tokens = []
        for part in _lay_out(text, images):
            if isinstance(part, int):
                tokens += [IMAGE_ROW] * part
                continue
            for run in self._tokenizer.split(part, markers):
                tokens += (
                    [run] if isinstance(run, int) else self._tokenizer.encode_with(escaper.unescape(run), ordinary)
                )
        return tokens

    def _markers(self, images: list[Views]) -> frozenset[str]:
        """Added tokens that give a prompt its structure, unlike those that only abbreviate common text."""
        layouts = {part for views in images for part in views.layout if isinstance(part, str)}
        structure = "\0".join([self._source, self._tokenizer.bos_text, self._tokenizer.eos_text, *layouts])
        named = (text for text in self._tokenizer.user_defined if text.strip() and text in structure)
        return frozenset([*self._tokenizer.control, *named])

    def _render(self, messages: Sequence[Message], escaper: "_MarkerEscaper", enable_thinking: bool) -> str:
        turns = [self._turn(message, escaper) for message in messages]
        text = self._template.render(turns, enable_thinking=enable_thinking, tools=escaper.within(messages[-1].tools))
        if enable_thinking and not self._thinks(turns):
            raise InputError("This model's chat template has no thinking mode. Remove [[enable_thinking]].")
        self._check_roles_shown(messages, turns, enable_thinking)
        return text

    def _thinks(self, turns: list[dict[str, Any]]) -> bool:
        """Whether the switch does something, or the template opens a thought in any case."""
        text = self._template.render(turns, enable_thinking=True)
        return text.rstrip().endswith("<think>") or text != self._template.render(turns, enable_thinking=False)

    def _check_roles_shown(
        self, messages: Sequence[Message], turns: list[dict[str, Any]], enable_thinking: bool
    ) -> None:
        """Some templates pass over a role that they do not know, or a system message that is not first."""
        doubtful = {
            index: f"{_PROBE}{index}x"
            for index, message in enumerate(messages)
            if message.role in ("system", "tool") and any(message.parts)
        }
        if not doubtful:
            return
        probed = [
            turn | {"content": self._content([doubtful[index]])} if index in doubtful else turn
            for index, turn in enumerate(turns)
        ]
        text = self._template.render(probed, enable_thinking=enable_thinking)
        for index, probe in doubtful.items():
            if probe not in text:
                raise InputError(
                    f"This model's chat template leaves out message {index + 1} ({messages[index].role}). "
                    "Put its text in a user message."
                )

    def _turn(self, message: Message, escaper: "_MarkerEscaper") -> dict[str, Any]:
        parts = [escaper.escape(part) if isinstance(part, str) else part for part in message.parts]
        turn: dict[str, Any] = {"role": message.role}
        if message.calls:
            turn["tool_calls"] = [
                {"type": "function", "function": escaper.within(vars(each))} for each in message.calls
            ]
        # Such a template drops the thoughts of earlier turns, but cannot find them in escaped text.
        if message.role == "assistant" and "reasoning_content" in self._source and parts:
            opening, closing = escaper.escape("<think>"), escaper.escape("</think>")
            if isinstance(parts[0], str) and closing in parts[0]:
                thought, _, answer = parts[0].partition(closing)
                turn["reasoning_content"] = thought.removeprefix(opening).strip("\n")
                parts[0] = answer.lstrip("\n")
        return turn | {"content": self._content(parts)}

    def _content(self, parts: Sequence[str | PromptImage]) -> str | list[dict[str, str]]:
        """Typed parts if the template needs them or can place images; otherwise one string."""
        has_images = any(isinstance(part, PromptImage) for part in parts)
        if self._takes_images if has_images else not self._takes_strings:
            typed = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
            return typed or [{"type": "text", "text": ""}]
        return "".join(part if isinstance(part, str) else part.views.placeholder for part in parts)

    @cached_property
    def _takes_strings(self) -> bool:
        return _PROBE in self._try(_PROBE) or _PROBE not in self._try([{"type": "text", "text": _PROBE}])

    @cached_property
    def _takes_images(self) -> bool:
        text = {"type": "text", "text": _PROBE}
        plain, pictured = self._try([text]), self._try([{"type": "image"}, text])
        printed_whole = repr(_PROBE) in pictured or f'"{_PROBE}"' in pictured
        return _PROBE in pictured and pictured != plain and not printed_whole

    @cached_property
    def _takes_later_system_message(self) -> bool:
        said = (("system", "a"), ("user", "b"), ("assistant", "c"), ("system", _PROBE), ("user", "d"))
        turns = [{"role": role, "content": self._content([text])} for role, text in said]
        try:
            return _PROBE in self._template.render(turns, enable_thinking=False)
        except (InputError, ModelError):
            return False

    def _try(self, content: object) -> str:
        try:
            return self._template.render([{"role": "user", "content": content}], enable_thinking=False)
        except InputError:
            return ""

    @cached_property
    def _template(self) -> "ChatTemplate":
        from vlm_pipeline.decoders.gguf.text.chat_template import ChatTemplate  # raw prompts need no Jinja

        if not self._source:
            raise ModelError(
                "This model has no chat template. Use `vlm generate` with a raw prompt, or an instruct model."
            )
        return ChatTemplate(self._source, self._tokenizer.bos_text, self._tokenizer.eos_text)


class _MarkerEscaper:
    """Hides each character that could begin a marker, however the template then joins or trims the text.

    The stand-ins are lone surrogates. Nobody can type one, since `well_formed` removes them first.
    """

    def __init__(self, markers: set[str]) -> None:
        openers = sorted({ord(marker[0]) for marker in markers if marker})
        if len(openers) > len(_SURROGATES):
            raise ModelError("The model's tokenizer is damaged (too many control tokens). Convert it again.")
        self._hide = dict(zip(openers, _SURROGATES, strict=False))
        self._show = dict(zip(_SURROGATES, openers, strict=False))

    def escape(self, text: str) -> str:
        return well_formed(text).translate(self._hide)

    def within(self, value: Any) -> Any:
        """Escapes every text in a JSON value."""
        if isinstance(value, dict):
            return {self.escape(key): self.within(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(self.within, value))
        return self.escape(value) if isinstance(value, str) else value

    def unescape(self, text: str) -> str:
        return well_formed(text.translate(self._show))


def _with_one_system_message(messages: Sequence[Message], keeps_later: bool) -> Sequence[Message]:
    """Clients send `system` and `developer` messages at any point, and most templates take only one, at the start."""
    leading = list(takewhile(lambda message: message.role == "system", messages))
    rest: list[Message] = []
    for message in messages[len(leading) :]:
        # Images are matched to their places by order, so a message that has one cannot move.
        is_moved = message.role == "system" and not keeps_later and not any(images_in([message]))
        (leading if is_moved else rest).append(message)
    if not leading:
        return messages
    parts = [part for message in leading if message.parts for part in ("\n\n", *message.parts)][1:]
    *earlier, last = Message("system", tuple(parts)), *rest
    return [*earlier, replace(last, tools=messages[-1].tools)]


def _check_size(messages: Sequence[Message]) -> None:
    if not messages:
        raise InputError("There is no message to answer. Send at least one.")
    if len(messages) + sum(len(message.parts) for message in messages) > MAX_PARTS:
        raise InputError(f"The conversation has over {MAX_PARTS:,} messages and parts. Shorten it.")


def _lay_out(text: str, images: list[Views]) -> Iterator[str | int]:
    """Runs of text and counts of rows, with each image's layout in place of its placeholder."""
    placeholders = {views.placeholder for views in images}
    if (places := sum(text.count(placeholder) for placeholder in placeholders)) != len(images):
        raise InputError(
            f"This model's chat template made {places} places for {len(images)} images. "
            "Put images in user messages, and use the decoder that belongs to the vision encoder."
        )
    run = ""
    for views in images:
        before, _, text = text.partition(views.placeholder)
        run += before
        for part in views.layout:
            if isinstance(part, str):
                run += part
            else:
                yield from (run, part)
                run = ""
    yield run + text
