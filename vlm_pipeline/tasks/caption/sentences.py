"""Tidies a description: whole sentences, each once, with no words about the picture being a picture."""

import re

# A full stop after a lone letter, a title or a list's number does not end a sentence,
# and nor does a mark that the sentence runs on from, as in "12 oz. can" and "No. 5".
_SENTENCE_END = re.compile(
    r"""(?:(?<!\b[A-Za-z])(?<!\b(?:Mr|Ms|Dr|St|Mt|vs))(?<!\bMrs)(?<!^\d)(?<!^\d\d)\.|[!?])["'”’)*]*(?=\s|\Z)"""
    r"(?! +[a-z])(?!(?<=\b[Nn]o\.) +\d)|[。！？]",
    re.MULTILINE,
)
_PICTURE = r"(?:image|picture|photo|photograph)"
_SHOWING = r"(?:shows|showing|depicts|depicting|features|featuring|captures|contains|displays|presents)"
_FILLER = re.compile(
    rf"(?:alt(?:[ -]text)?|caption):\s*|in (?:this|the) {_PICTURE},? (?:(?:we|I|you) can see|there (?:is|are)) "
    rf"|in (?:this|the) {_PICTURE},? |(?:this|the) {_PICTURE} (?:{_SHOWING}|is of) "
    rf"|(?:this is )?an? {_PICTURE} (?:of|{_SHOWING}) |(?:this is|there (?:is|are)) (?=an? |two |three )",
    re.IGNORECASE,
)
_MARKDOWN = re.compile(r"\*\*|__|`|^#+ +|^[-*•] +", re.MULTILINE)


def whole_sentences(text: str, is_cut: bool) -> str:
    """Without the sentence that the token limit cut."""
    if not is_cut:
        return text
    ends = _ends(text, is_cut)
    # If not even one sentence fitted, its whole words are kept.
    return text[: ends[-1]] if ends else (text.rsplit(maxsplit=1) or [""])[0].rstrip(",;:")


def one_sentence(text: str, is_cut: bool) -> str:
    text = _without_filler(" ".join(_MARKDOWN.sub("", text).split()))
    if text.startswith('"') and text.endswith('"') and text.count('"') == 2:
        text = _without_filler(text[1:-1])
    ends = _ends(text, is_cut)
    return text[: ends[0]] if ends else whole_sentences(text, is_cut)


def paragraphs(text: str, is_cut: bool) -> str:
    text = whole_sentences(_without_filler(text), is_cut)
    ends, distinct = _ends(text, False), dict[str, str]()
    for start, end in zip([0, *ends], [*ends, len(text)], strict=True):
        distinct.setdefault(text[start:end].strip(), text[start:end])
    return "".join(distinct.values())


def _ends(text: str, is_cut: bool) -> list[int]:
    ends = [found.end() for found in _SENTENCE_END.finditer(text)]
    may_be_decimal = is_cut and re.search(r"\d\.\Z", text)  # perhaps half of 3.50
    return [end for end in ends if end < len(text) or not may_be_decimal]


def _without_filler(text: str) -> str:
    while (filler := _FILLER.match(text)) and (rest := text[filler.end() :]):
        text = rest[0].upper() + rest[1:]
    return text
