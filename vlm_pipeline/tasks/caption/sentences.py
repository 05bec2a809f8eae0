"""Tidies a description: whole sentences, each once, with no words about the picture being a picture."""

import re
from collections import Counter
from collections.abc import Sequence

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
    rf"|in (?:this|the) {_PICTURE},? (?!frame)"
    rf"|(?:this|the) (?:provided |given )?{_PICTURE} (?:{_SHOWING}|is of|is(?= an? )) "
    # In "a picture of a cat hangs on the wall", the picture is the subject.
    rf"|(?:this is )?an? {_PICTURE} (?:of|{_SHOWING}) (?![^.]*\b(?:hangs|sits|stands|is (?:hanging|hung|pinned))\b)"
    r"|(?:this is|there (?:is|are)) (?=an? |two |three )",
    re.IGNORECASE,
)
_MARKDOWN = re.compile(r"\*\*|__|`|^#+ +|^[-*•] +", re.MULTILINE)
_CLAUSE_BREAK = re.compile(
    r"[,;:] | (?=(?:and|with|while|which|that|in|on|at|near|next to|by|from|behind|under|over|beside)\b)"
)
# What models were taught to say to a question that the picture does not settle.
NON_ANSWER = re.compile(r"\bunanswerable\b|\banswering does not require\b|\bnot a question\b", re.IGNORECASE)
_NO_DESCRIPTION = re.compile(
    r"(?:yes|no|none|nothing|unknown|n/a)\W*$|(?:sorry|I(?: am|'m) (?:sorry|unable)|I can(?:not|'t)|as an AI)\b",
    re.IGNORECASE,
)
_MAX_LOOP_WORDS = 40
_MIN_CLAUSE_WORDS = 2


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


def paragraph(text: str, is_cut: bool) -> str:
    """Return the text as one line, without headings or the sentences that repeat themselves or an earlier one."""
    lines = _MARKDOWN.sub("", _without_filler(text)).splitlines()
    text = " ".join(line for line in lines if len(lines) == 1 or not line.rstrip().endswith(":"))
    distinct = dict.fromkeys(sentences_in(whole_sentences(" ".join(text.split()), is_cut)))
    joined = " ".join([each for each in distinct if not is_looping(each, 3)] or distinct)
    return re.sub(r"(?<=[。！？]) ", "", joined)


def sentences_in(text: str) -> list[str]:
    ends = _ends(text, False)
    pieces = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return list(filter(None, pieces))


def within_words(text: str, limit: int) -> str:
    """Keep the whole sentences that fit, or else the first one's clauses that do."""
    words = list(re.finditer(r"\S+", text))
    if len(words) <= limit:
        return text
    ends = [end for end in _ends(text, False) if end <= words[limit - 1].end()]
    if ends:
        return text[: ends[-1]]
    return without_ending(text[: words[limit].end()]) or text[: words[limit - 1].end()].rstrip(",;:")


def without_ending(unfinished: str) -> str:
    """End a sentence before its last clause. It is empty if nothing is left then."""
    for found in reversed(list(_CLAUSE_BREAK.finditer(unfinished))):
        kept = unfinished[: found.start()].rstrip(",;: ")
        is_open = kept.count('"') % 2 or re.search(r"\b(?:is|are|and|with|that|which|a|an|the|next|close)$", kept)
        if len(kept.split()) >= _MIN_CLAUSE_WORDS and not is_open:
            return f"{kept}."
    return ""


def is_looping(text: str, times: int) -> bool:
    """Whether a phrase stands this many times in a row, or once more than that in one list."""
    words = re.findall(r"\w+", text.lower())
    for length in range(2, min(_MAX_LOOP_WORDS, len(words) // times) + 1):
        same = 0
        for at in range(length, len(words)):
            same = same + 1 if words[at] == words[at - length] else 0
            if same >= length * (times - 1) and not "".join(words[at - length : at]).isdigit():
                return True
    items = (Counter(re.findall(r", (?:and )?([a-z]+ [a-z ]+)(?=[,.])", each)) for each in sentences_in(text))
    return any(count > times for counts in items for count in counts.values())


def is_description(text: str, times: int) -> bool:
    """Whether it says something of a picture, with no loop of this many `times`."""
    is_refusal = NON_ANSWER.search(text) or _NO_DESCRIPTION.match(text)
    return any(map(str.isalnum, text)) and not is_refusal and not is_looping(text, times)


def listed(items: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def with_article(name: str) -> str:
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def _ends(text: str, is_cut: bool) -> list[int]:
    ends = [found.end() for found in _SENTENCE_END.finditer(text)]
    may_be_decimal = is_cut and re.search(r"\d\.\Z", text)  # perhaps half of 3.50
    return [end for end in ends if end < len(text) or not may_be_decimal]


def _without_filler(text: str) -> str:
    while (filler := _FILLER.match(text)) and (rest := text[filler.end() :]):
        text = rest[0].upper() + rest[1:]
    return text
