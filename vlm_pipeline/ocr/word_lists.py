"""The words of seven languages, with how common each is."""

from collections.abc import Set
from functools import lru_cache

from spellchecker import SpellChecker

_COMMON_WORDS = {
    "en": "the and of to for with you is",
    "de": "der die und das ist mit für nicht von",
    "es": "el los las del y por con una que",
    "fr": "le les des est et une pour dans du",
    "it": "il di che della per non è gli",
    "nl": "het een van en voor niet zijn",
    "pt": "não os da do uma em com para que",
}


@lru_cache(maxsize=2)
def word_frequencies(language: str) -> dict[str, float]:
    """How often each word comes among 100,000."""
    words = SpellChecker(language).word_frequency
    scale = 1e5 / words.total_words
    return {word: count * scale for word, count in words.dictionary.items()}


def language_of(words: Set[str]) -> str:
    """The language of these lower-case words, which is English unless another has clearly more of its common ones."""
    votes = {language: len(words & set(common.split())) for language, common in _COMMON_WORDS.items()}
    votes["en"] += 1
    return max(votes, key=votes.__getitem__)
