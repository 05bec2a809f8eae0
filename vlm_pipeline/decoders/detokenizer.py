"""From the bytes that a model emits to text that is safe to show."""

import codecs
import re
from collections.abc import Sequence
from typing import Literal

THINK, END_THINK = "<think>", "</think>"

# A loop is a unit repeated this many times in a row, over at least this many bytes.
PHRASE_REPEATS, PHRASE_BYTES = 4, 256
ROW_REPEATS, ROW_BYTES = 50, 1024
MAX_UNIT_BYTES = 2048
_PROBE_BYTES = 128

_LETTER = re.compile(r"[^\W\d_]")
_CELLS = re.compile(r"[|\t]|</?\w+>|[{\[].*[}\]]", re.DOTALL)
_SENTENCE_END = re.compile(r"[^\W\d_][.!?。]\s*\n")
_FIELDS = re.compile(r"[\d,;]|\S {2,}\S")


class ThoughtSplitter:
    """Takes the thought that an answer opens with out of its text."""

    def __init__(self, is_open: bool) -> None:
        """`is_open` if the prompt has opened one."""
        self.state: Literal["undecided", "thinking", "answering"] = "thinking" if is_open else "undecided"
        self.thought = ""
        self._held = ""

    def push(self, new: str, final: bool = False) -> str:
        """What belongs to the answer."""
        text, self._held = self._held + new, ""
        if self.state == "undecided":
            if text.lstrip().startswith(THINK):
                self.state, text = "thinking", text.lstrip().removeprefix(THINK)
            elif THINK.startswith(text.lstrip()) and not final:
                self._held, text = text, ""
            else:
                self.state = "answering"
        if self.state != "thinking":
            return text
        thought, ended, answer = text.partition(END_THINK)
        if ended:
            self.state = "answering"
        elif not final:  # the end may be part of the closing tag, or the space before it
            cut = next(at for at in range(len(text) + 1) if END_THINK.startswith(text[at:].lstrip()))
            thought, self._held = text[:cut], text[cut:]
        self.thought = (self.thought + (thought.rstrip() if ended else thought)).lstrip()
        return answer


class TextStream:
    """Releases whole characters, and holds back whatever may turn out to be a stop string."""

    def __init__(self, stop: Sequence[str], strip_leading: bool, thoughts: ThoughtSplitter | None = None) -> None:
        self.thoughts = thoughts
        self._thought_shown = 0
        self.stopped = False
        self._stop = stop
        self._strip_leading = strip_leading
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    def push(self, piece: bytes) -> str:
        return self._release(self._decode(piece, final=False))

    def flush(self) -> str:
        """End the stream. A character that was cut short becomes U+FFFD."""
        text = self._release(self._decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def new_thought(self) -> str:
        """What has been thought since the last call."""
        thought = self.thoughts.thought if self.thoughts else ""
        new, self._thought_shown = thought[self._thought_shown :], len(thought)
        return new

    def _decode(self, piece: bytes, final: bool) -> str:
        text = self._decoder.decode(piece, final)
        return self.thoughts.push(text, final) if self.thoughts else text

    def _release(self, new: str) -> str:
        if self.stopped:
            return ""
        if self._strip_leading:
            new = new.lstrip()
            self._strip_leading = not new
        text = self._held + new
        # The first stop string to be complete wins, so the result does not depend on where pieces are cut.
        if matches := [(start + len(stop), start) for stop in self._stop if (start := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(matches)[1]]
        cut = next((at for at in range(len(text)) if self._may_stop(text[at:])), len(text))
        self._held = text[cut:]
        return text[:cut]

    def _may_stop(self, tail: str) -> bool:
        return any(stop.startswith(tail) for stop in self._stop)


class LoopDetector:
    """Notices a model that repeats itself. Rows, rules and numbers may go on far longer than a phrase."""

    def __init__(self) -> None:
        self._text = bytearray()

    def push(self, piece: bytes) -> bool:
        """Whether the text now ends in a loop."""
        text = self._text
        text += piece
        if len(text) < PHRASE_BYTES:
            return False
        # The distance back to the last copy of the newest bytes is the length of the repeating unit.
        probe = len(text) - _PROBE_BYTES
        earlier = text.rfind(text[probe:], max(0, probe - MAX_UNIT_BYTES), -1)
        if earlier < 0:
            return False
        period = probe - earlier
        if not self._repeats(period, PHRASE_REPEATS, PHRASE_BYTES):
            return False
        twice = text[-2 * period :].decode(errors="ignore")  # holds the unit whole, wherever it starts
        return not _is_row(twice) or self._repeats(period, ROW_REPEATS, ROW_BYTES)

    def _repeats(self, period: int, times: int, at_least: int) -> bool:
        span = max(period * times, at_least)
        return len(self._text) >= span and self._text[-span:-period] == self._text[period - span :]


def _is_row(text: str) -> bool:
    if not _LETTER.search(text) or _CELLS.search(text):
        return True
    return "\n" in text and bool(_FIELDS.search(text)) and not _SENTENCE_END.search(text)
