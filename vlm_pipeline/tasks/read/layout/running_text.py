"""Joins lines into running text, and tells a hyphen that only breaks a word from one that belongs to it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from vlm_pipeline.ocr.word_lists import word_frequencies
from vlm_pipeline.text_layer.layer import Word

LIST_MARKER = re.compile(r"[•·●○◦▪■□‣➢►✓*–—-]|\(?(?:\d{1,3}|[a-zA-Z]|[ivx]{2,4})[.)]")
_HYPHENS = "-\u2010\xad"
_BROKEN = re.compile(rf"\W*([^\W\d_]{{2,}})[{_HYPHENS}]")
_REST = re.compile(r"([^\W\d_]+(?:['’][^\W\d_]+)?)(?:/[^\W\d_]+)?[^\w@/]*[\d⁰¹²³⁴-⁹]*")
_ALWAYS_HYPHENATED = ("self", "well", "non", "half")


class Spelling:
    """The words that a page uses, which are a dictionary for any language."""

    def __init__(self, lines: Iterable[Sequence[Word]]) -> None:
        self._known: set[str] = set()
        for words in lines:
            # The first word of a line may be the rest of a broken one.
            for word in words[1:]:
                if word.text[-1] not in _HYPHENS:
                    self._known.update(re.findall(r"\w+(?:-\w+)*", word.text.lower()))

    def joined(self, lines: Iterable[Sequence[Word]]) -> list[Word]:
        """The lines' words, with those that were broken at a line's end made whole."""
        words: list[Word] = []
        for first, *rest in filter(None, lines):
            whole = self._whole(words[-1].text, first.text) if words and words[-1].is_struck == first.is_struck else ""
            if whole:
                words[-1] = replace(min(words[-1], first, key=lambda word: word.confidence), text=whole)
            words += rest if whole else [first, *rest]
        return words

    def _whole(self, start: str, end: str) -> str:
        if start.endswith("\xad"):
            return start[:-1] + end
        if not re.search(rf"\w[{_HYPHENS}–—/]$", start) or end in ("and", "or", "und", "oder"):
            return ""
        head, tail = _BROKEN.fullmatch(start), _REST.fullmatch(end)
        if not head or not tail:  # An address, a part's number or a longer compound.
            return start + end
        before, after = head[1].lower(), tail[1].lower()
        if f"{before}-{after}" in self._known:
            return start + end
        if before + after in self._known or (end[0].islower() and not self._is_compound(before, after)):
            return start[:-1] + end
        return start + end

    def _is_compound(self, before: str, after: str) -> bool:
        """Only English hyphenates two words that make no third. German and Dutch join them."""
        is_english = not self._known.isdisjoint(("the", "and"))
        words = word_frequencies("en").keys() if is_english else self._known
        are_words = all(len(each) > 3 and (each in words or each in self._known) for each in (before, after))
        return before in _ALWAYS_HYPHENATED or (are_words and before + after not in words)
