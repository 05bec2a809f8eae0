"""A list of keywords with their hierarchy, as a person types it or as a photo manager or a spreadsheet saves it."""

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.text import read_text
from vlm_pipeline.tasks.caption.keyword_tables import Keyword, table_keywords

BUILTIN = "builtin"
MAX_KEYWORDS = 20_000
MAX_KEYWORD_CHARACTERS = 200
MAX_LEVELS = 32

Vocabulary = tuple[Keyword, ...]

_SEPARATORS = ",;\t，、；،"
# A separator inside quotation marks, brackets or a number is part of the keyword.
_ITEM = re.compile(rf'(?:"[^"]*"|“[^“”]*”|\([^()]*\)|\d,\d{{3}}\b|[^{_SEPARATORS}])+')
_BULLET = re.compile(r"(?:[-*+–]|\d{1,5}[.)])\s+|[•◦▪·]\s*")
_HEADING = re.compile(rf"([^:{_SEPARATORS}]+):(?:\s*$|\s+(?=.*[{_SEPARATORS}]))")
_TITLES = {"keyword", "keywords", "tags"}


def read_vocabulary(source: str) -> Vocabulary:
    """Levels are indented, as Lightroom exports them, or stand between bars. Only the lowest are looked for."""
    text = read_text(Path(__file__).with_name("keywords.txt") if source == BUILTIN else source)
    if text.lstrip().startswith(("{\\rtf", "<")):
        raise InputError(f"{source} is rich text, HTML or XML. Save it as plain text, with one keyword on a line.")
    text = unicodedata.normalize("NFC", text).replace("\xa0", " ").replace("\u200b", "").replace("\ufeff", "")
    # Lightroom puts synonyms in braces.
    lines = ["" if line.lstrip().startswith(("#", "{", "}", "```")) else line.rstrip() for line in text.splitlines()]
    # A slash is digiKam's mark, but in any other list it may be part of a name.
    between = r"[|>]" if any(re.search(r"[|>]|^\t", line) for line in lines) else "/"
    paths: dict[Keyword, None] = {}
    table = table_keywords(lines, source)
    for written in _listed_keywords(lines, source) if table is None else table:
        path = tuple(filter(None, (_tidy(name) for level in written for name in re.split(between, level))))
        _check_size(path, source)
        paths[path] = None
    parents = {path[:depth] for path in paths for depth in range(len(path))} | {()}
    keywords = tuple(path for path in paths if path not in parents)
    if not keywords:
        raise InputError(f"{source} has no keywords. Write one on each line; a line that begins with # is a comment.")
    if len(keywords) > MAX_KEYWORDS:
        raise InputError(f"{source} has {len(keywords):,} keywords. Give at most {MAX_KEYWORDS:,}.")
    return keywords


def _listed_keywords(lines: list[str], source: str) -> Iterator[Keyword]:
    """Each item of each line, behind the headings and the less indented lines above it."""
    above: list[tuple[int, Keyword]] = []
    last_step = 0
    for number, line in enumerate(lines, 1):
        content = line.lstrip(" " + _SEPARATORS).lstrip()
        if not content or (not above and content.lower() in _TITLES):
            continue
        # A spreadsheet indents by leaving cells empty.
        indent = len(re.sub("[,;]", "\t", line[: -len(content)]).expandtabs())
        if bullet := _BULLET.match(content):
            content = content[bullet.end() :]
        heading = _HEADING.match(content)
        items = _items(content[heading.end() :] if heading else content)
        if heading and not items:
            indent -= 2  # what follows a heading belongs to it without being indented
        # One space is a slip and makes no level, but several such lines in a row may have been meant as one.
        step = indent - above[-1][0] if above else 0
        if step == 0 and last_step == 1 and len(items) == 1:
            raise InputError(
                f"Line {number} of {source} and the one before it begin with a single extra space. "
                "Remove it, or indent by a tab or two spaces to put them in a category."
            )
        last_step = step
        above = [each for each in above if each[0] + 2 <= indent]
        parent = above[-1][1] if above else ()
        if heading and _tidy(heading[1]).lower() not in _TITLES:
            parent = (*parent, heading[1])
        if len(parent) > MAX_LEVELS:
            _check_size(parent, source)
        if len(items) > 1:  # in "Animals > cat, dog" the category is that of both
            *shared, items[0] = re.split(r"[|>]", items[0]) if not re.search(r"[|>]", "".join(items[1:])) else items[:1]
            parent = (*parent, *shared)
        yield from ((*parent, item) for item in items)
        above.append((indent, (*parent, *items) if len(items) == 1 and not heading else parent))


def _items(text: str) -> list[str]:
    items = [item.strip() for item in _ITEM.findall(text) if _tidy(item)]
    if len(items) > 1:  # a list may be written as a sentence
        items[-1] = re.sub(r"^(?:and|or) ", "", items[-1])
        if items[-1].count(".") == 1:
            items[-1] = items[-1].removesuffix(".")
    return items


def _tidy(name: str) -> str:
    name = " ".join(name.split()).strip('[]"“” ')
    return name[1:-1] if re.fullmatch(r"['‘].*['’]", name) else name


def _check_size(path: Keyword, source: str) -> None:
    if len(path) > MAX_LEVELS:
        raise InputError(f"{source} has a keyword of over {MAX_LEVELS} levels. Write one keyword on each line.")
    for name in path:
        if len(name) > MAX_KEYWORD_CHARACTERS:
            raise InputError(
                f'"{name[:40]}..." in {source} is over the limit of {MAX_KEYWORD_CHARACTERS} characters. '
                "Put commas or line breaks between keywords."
            )
