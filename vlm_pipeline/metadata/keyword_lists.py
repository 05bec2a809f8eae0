"""The three lists in which XMP keeps keywords. Most programs read only the first that they find, so each holds all."""

from collections.abc import Iterable, Sequence
from functools import partial

from vlm_pipeline.metadata.ledger import Ledger
from vlm_pipeline.metadata.xmp import HIERARCHY, SUBJECT, TAGS_LIST, Xmp

Keyword = tuple[str, ...]  # from its top category down

KEYWORD_LISTS = (SUBJECT, HIERARCHY, TAGS_LIST)
# Each hierarchy's separator. Neither has an escape, so a look-alike stands in for it within a name.
_SEPARATORS = {HIERARCHY: ("|", "\N{BROKEN BAR}"), TAGS_LIST: ("/", "\N{DIVISION SLASH}")}


def add_owners_keywords(xmp: Xmp, ledger: Ledger, sources: Sequence[Xmp], with_tags_list: bool) -> None:
    """Put each keyword that the owner gave in any of `sources` into each of the sidecar's lists."""
    owners = {name: _owners_items(sources, name) for name in KEYWORD_LISTS}
    paths = [_parse(HIERARCHY, item) for item in owners[HIERARCHY]]
    # AC/DC in digiKam's list is one name if another list says so.
    spelt = {_key(path) for path in paths} | {_key((item,)) for item in owners[SUBJECT]}
    paths += [path for path in (_parse(TAGS_LIST, item) for item in owners[TAGS_LIST]) if _key(path) not in spelt]
    paths = list(filter(None, paths))
    flat = [_parse(HIERARCHY, item) for item in owners[SUBJECT]]
    _add_owners(xmp, ledger, SUBJECT, [*((item,) for item in owners[SUBJECT]), *paths])
    # Immich prefers digiKam's list, which other programs do not keep up. It is not begun without need.
    for name in (HIERARCHY, TAGS_LIST) if with_tags_list or owners[TAGS_LIST] else (HIERARCHY,):
        _add_owners(xmp, ledger, name, paths)
        levels = {level.casefold() for item in xmp.texts(name) for level in _parse(name, item)}
        _add_owners(xmp, ledger, name, [path for path in flat if len(path) > 1 or _key(path) not in levels])


def add_our_keywords(xmp: Xmp, ledger: Ledger, keywords: Sequence[Keyword]) -> None:
    """Add those that each list lacks, and record them as ours."""
    for name in KEYWORD_LISTS:
        for item in _add(xmp, name, keywords):
            ledger.mark(name, item)


def remove_our_keywords(xmp: Xmp, ledger: Ledger) -> None:
    """Remove those that vlm added."""
    for name in KEYWORD_LISTS:
        xmp.remove_texts(name, partial(ledger.is_ours, name))


def remove_garbled_keywords(xmp: Xmp) -> None:
    """Version 1 copied Latin-1 keywords as if they were UTF-8, and AC/DC as a hierarchy. They are copied again."""
    with_slash = {"/".join(_parse(HIERARCHY, item)) for item in xmp.texts(HIERARCHY) if "/" in item}
    xmp.remove_texts(TAGS_LIST, with_slash.__contains__)
    for name in KEYWORD_LISTS:
        xmp.remove_texts(name, lambda item: "\N{REPLACEMENT CHARACTER}" in item)


def _owners_items(sources: Sequence[Xmp], name: str) -> list[str]:
    items = []
    for source in sources:
        ledger = Ledger(source)
        items += [item for item in source.texts(name) if not ledger.is_ours(name, item)]
    return items


def _add_owners(xmp: Xmp, ledger: Ledger, name: str, keywords: Sequence[Keyword]) -> None:
    _add(xmp, name, keywords)
    owners = {_spell(name, keyword).casefold() for keyword in keywords if keyword}
    for item in xmp.texts(name):
        if item.casefold() in owners:
            ledger.unmark(name, item)


def _add(xmp: Xmp, name: str, keywords: Iterable[Keyword]) -> list[str]:
    known = set() if name == SUBJECT else {_key(_parse(name, item)) for item in xmp.texts(name)}
    return xmp.add_items(name, (_spell(name, each) for each in keywords if each and _key(each) not in known))


def _parse(name: str, item: str) -> Keyword:
    separator, stand_in = _SEPARATORS[name]
    return tuple(level.strip().replace(stand_in, separator) for level in item.split(separator) if level.strip())


def _spell(name: str, keyword: Keyword) -> str:
    if name == SUBJECT:
        return keyword[-1]
    separator, stand_in = _SEPARATORS[name]
    return separator.join(level.replace(separator, stand_in) for level in keyword)


def _key(keyword: Keyword) -> str:
    return "/".join(keyword).casefold()
