"""Log-probabilities of an answer's tokens, and how sure they say that the model is."""

import json
import math
import re
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from vlm_pipeline.answers import TokenLogprob
from vlm_pipeline.decoders.gguf.sampling.sampler import Logits, likeliest
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer

_BETWEEN_VALUES = re.compile(r"[\s{,:]*")


def log_softmax(logits: Logits) -> Logits:
    shifted: Logits = logits - logits[likeliest(logits)]
    return shifted - np.float32(math.log(np.exp(shifted).sum()))


def describe(tokenizer: Tokenizer, token: int, logprobs: Logits, alternatives: int | None = None) -> TokenLogprob:
    top = np.argpartition(-logprobs, alternatives)[:alternatives].tolist() if alternatives else []
    allowed = sorted((each for each in top if logprobs[each] > -np.inf), key=lambda each: -logprobs[each])
    piece = tokenizer.piece(token)
    others = tuple(describe(tokenizer, each, logprobs) for each in allowed)
    return TokenLogprob(piece.decode(errors="replace"), float(logprobs[token]), tuple(piece), others)


def confidence(tokens: Sequence[TokenLogprob]) -> float:
    """The probability of the least likely token that holds a letter or digit. Doubt about punctuation is harmless."""
    words = [each for each in tokens if re.search(r"[\w\ufffd]", each.token)]
    return math.exp(min((each.logprob for each in words or tokens), default=-math.inf))


def field_confidences(tokens: Sequence[TokenLogprob]) -> dict[str, float]:
    """Of each value of the JSON object that the tokens spell."""
    data = b"".join(bytes(each.utf8) for each in tokens)
    text, decoder = data.decode("latin-1"), json.JSONDecoder(strict=False)  # so that places count bytes
    ends = list(accumulate(len(each.utf8) for each in tokens))
    found, at = {}, 0

    def next_value(at: int) -> tuple[int, int]:
        start = _BETWEEN_VALUES.match(text, at).end() if text[at] != ":" else at + 2  # type: ignore[union-attr]
        return start, decoder.raw_decode(text, start)[1]

    while text.startswith("{") and text[at:].strip("{} "):
        name = slice(*next_value(at))
        start, at = next_value(name.stop)
        own = [each for each, end in zip(tokens, ends, strict=True) if end > start and end - len(each.utf8) < at]
        found[json.loads(data[name])] = confidence(own)
    return found
