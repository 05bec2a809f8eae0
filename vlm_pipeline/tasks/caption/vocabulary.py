"""A list of keywords, one on a line, with their hierarchy."""

import re
from pathlib import Path

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.text import read_text

BUILTIN = "builtin"
MAX_KEYWORDS = 20_000

Keyword = tuple[str, ...]  # from its top category down
Vocabulary = tuple[Keyword, ...]


def read_vocabulary(source: str) -> Vocabulary:
    """Levels are indented, as Lightroom exports them, or stand between bars. Only the lowest are looked for."""
    text = read_text(Path(__file__).with_name("keywords.txt") if source == BUILTIN else source)
    lines = [line for line in text.replace("\xa0", " ").splitlines() if line.strip() and line.strip()[0] not in "#{"]
    # A slash is digiKam's mark, but in any other list it may be part of a name.
    between = r"[|>]" if any(re.search(r"[|>]|^\t", line) for line in lines) else "/"
    above: list[tuple[int, Keyword]] = []
    paths: dict[Keyword, None] = {}
    for line in lines:
        indent = len(line.expandtabs()) - len(line.expandtabs().lstrip())
        above = [each for each in above if each[0] < indent]
        names = tuple(filter(None, (" ".join(name.split()).strip('[]"') for name in re.split(between, line))))
        above.append((indent, (*(above[-1][1] if above else ()), *names)))
        paths[above[-1][1]] = None
    parents = {path[:depth] for path in paths for depth in range(len(path))} | {()}
    keywords = tuple(path for path in paths if path not in parents)
    if not 0 < len(keywords) <= MAX_KEYWORDS:
        raise InputError(f"{source} has {len(keywords):,} keywords. Give from 1 to {MAX_KEYWORDS:,}, one on a line.")
    return keywords
