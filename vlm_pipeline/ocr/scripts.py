"""Tells what was read from what only looks so, on a page that may be in a script that the recogniser lacks."""

import re
from dataclasses import dataclass

from vlm_pipeline.images.boxes import Quad
from vlm_pipeline.ocr.lines import SURE, Attempt

MIN_CONFIDENCE = 0.5
LEGIBLE = 0.7  # Even poor print in a known script scores above this.
MIN_UNREAD_ASPECT = 2  # A shorter mark that cannot be read is seldom print.
# A page is in an unknown script if this share of its lines' length is illegible, and that is more than a few words.
MIN_UNKNOWN_SHARE, MIN_UNKNOWN_LENGTH = 0.35, 10
# The dictionary has Vietnamese and Greek letters, but few with accents, and the recogniser silently leaves those out.
_PARTLY_KNOWN = re.compile("[ơưƠƯ]|[α-ω]{3}")
_BITS_OF_RULES = ("一", "二", "三")  # What the recogniser makes of a piece of a rule.


@dataclass(frozen=True)
class JudgedLines:
    """A page's lines, sorted into those that were read and those that were not."""

    lines: tuple[Attempt, ...]
    unread: tuple[Quad, ...]
    unknown_script: bool


def judge(attempts: list[Attempt]) -> JudgedLines:
    """Keep the lines that can be trusted. Among an unknown script, those are only the sure ones, such as numbers."""
    long = [attempt for attempt in attempts if attempt.ribbon.aspect >= MIN_UNREAD_ASPECT]
    illegible = sum(attempt.ribbon.aspect * _illegible_share(attempt) for attempt in long)
    unknown_script = illegible >= max(MIN_UNKNOWN_LENGTH, MIN_UNKNOWN_SHARE * sum(each.ribbon.aspect for each in long))
    lines, unread = [], []
    for attempt in attempts:
        if attempt.confidence < SURE and attempt.recognition.text.strip() in _BITS_OF_RULES:
            continue
        if _is_sure(attempt) if unknown_script else attempt.confidence >= MIN_CONFIDENCE:
            lines.append(attempt)
            unread += [attempt.ribbon.quad(start, end) for start, end in attempt.skipped]
        elif attempt.ribbon.aspect >= MIN_UNREAD_ASPECT and (attempt.confidence or attempt.skipped):
            unread.append(attempt.ribbon.quad())
    return JudgedLines(tuple(lines), tuple(unread), unknown_script)


def _illegible_share(attempt: Attempt) -> float:
    is_nonsense = 0 < attempt.confidence < LEGIBLE or _PARTLY_KNOWN.search(attempt.recognition.text)
    return 1 if is_nonsense else attempt.skipped_share


def _is_sure(attempt: Attempt) -> bool:
    return attempt.confidence >= SURE and not _PARTLY_KNOWN.search(attempt.recognition.text)
