"""Drafts for speculative decoding, by prompt lookup: what follows the answer's last bytes in a text that it may copy.

Bytes are matched, not tokens, because the same words are cut differently at the start of a line or a cell.
"""

from collections.abc import Sequence

from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer, well_formed
from vlm_pipeline.kernels.operators import PREFILL_TOKENS

MAX_DRAFT = PREFILL_TOKENS - 2  # so that each token gets the very logits of a step of its own
DRAFT_BY_MATCH = {32: MAX_DRAFT, 16: 16, 8: 8}  # tokens, by the bytes that match
PROMPT_MATCH = 32  # bytes. A prompt is copied less often than a given draft
NEAR = 96  # bytes after the last match, within which a few will do
LONGEST_PAUSE = 16  # steps without a draft, after drafts that were wrong


class Drafter:
    def __init__(self, tokenizer: Tokenizer, likely: str, prompt: Sequence[int]) -> None:
        """A draft never goes past a blank line of `likely`."""
        self._tokenizer, self._likely = tokenizer, well_formed(likely).encode()
        self._prompt = b"".join(map(tokenizer.piece, prompt))
        self._written, self._seen, self._run = b"", 0, 0  # `_run` counts the bytes since a control token
        self._cursor = self._pause = self._resumes_at = 0
        self._last: list[int] = []

    def propose(self, tokens: Sequence[int]) -> list[int]:
        """`tokens` is the answer so far."""
        if self._last:
            is_wrong = list(tokens[self._seen : self._seen + 2]) != self._last[:2]
            self._pause = min(2 * self._pause + 1, LONGEST_PAUSE) if is_wrong else 0
            self._resumes_at = len(tokens) + self._pause // 2
        for token in tokens[self._seen :]:
            piece = self._tokenizer.piece(token)
            self._written = (self._written + piece)[-PROMPT_MATCH:]
            self._run = 0 if self._tokenizer.is_control(token) else self._run + len(piece)
        self._seen = len(tokens)
        self._last = self._look_up() if self._seen >= self._resumes_at else []
        return self._last

    def _look_up(self) -> list[int]:
        written, likely = self._written, self._likely
        for size, count in DRAFT_BY_MATCH.items():
            if len(written) >= size and (self._seek(written[-size:], len(likely)) or self._seek(written[-size:], None)):
                return self._tokens(likely, self._cursor, count)
        if (run := written[-min(self._run, 8) :] if self._run else b"") and self._seek(run, self._cursor + NEAR):
            return self._tokens(likely, self._cursor, min(DRAFT_BY_MATCH.values()))
        if len(written) == PROMPT_MATCH and (at := self._prompt.rfind(written)) >= 0:
            return self._tokens(self._prompt, at + PROMPT_MATCH, 16)
        return []

    def _seek(self, ending: bytes, stop: int | None) -> bool:
        """Move the cursor past `ending`, if that comes between it and `stop`, or with None anywhere."""
        at = self._likely.find(ending, 0 if stop is None else max(self._cursor - len(ending), 0), stop)
        self._cursor = self._cursor if at < 0 else at + len(ending)
        return at >= 0

    def _tokens(self, source: bytes, start: int, count: int) -> list[int]:
        text = source[start : start + 8 * count].partition(b"\n\n")[0].decode(errors="ignore")
        return self._tokenizer.encode_answer(text)[:count]
