"""Merges one sidecar: all that the owner wrote about the photo, wherever it stands, and then what the model said."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from vlm_pipeline.metadata.keyword_lists import (
    KEYWORD_LISTS,
    Keyword,
    add_our_keywords,
    add_owners_keywords,
    remove_garbled_keywords,
    remove_our_keywords,
)
from vlm_pipeline.metadata.ledger import Ledger
from vlm_pipeline.metadata.reading import CAPTIONS, meaningful_texts
from vlm_pipeline.metadata.stock_text import is_stock_text
from vlm_pipeline.metadata.xmp import ALT_TEXT, DESCRIPTION, EXIF_DESCRIPTION, SUBJECT, TAGS_LIST, Xmp, storable

_TEXTS = (DESCRIPTION, ALT_TEXT)
_MERGED = {*_TEXTS, EXIF_DESCRIPTION, *KEYWORD_LISTS}
# What says how one file is stored or developed, or holds its previews and depth maps.
_NEVER_COPIED = re.compile(
    r"(vlm|darktable|xmpNote):|tiff:(?!Artist|Copyright)|exif:Pixel|xmp:Thumbnails|dc:format|photoshop:DocumentAnc"
    r"|\{http://ns\.(google\.com|adobe\.com/hdr-gain-map)"
)
# What holds for both halves of a pair. A JPEG's develop settings, for one, must not reach the RAW file.
_ABOUT_THE_SCENE = re.compile(
    r"(dc|Iptc4xmpCore|Iptc4xmpExt|xmpRights|digiKam|lr|mwg-rs):|photoshop:(?!ColorMode|ICC|Sidecar|Embedded|Legacy)"
    r"|xmp:(Rating|Label)|exif:(GPS|UserComment)"
)


@dataclass(frozen=True)
class Description:
    """What the model said of a picture."""

    texts: Mapping[str, str] = field(default_factory=dict)  # by property: DESCRIPTION or ALT_TEXT
    keywords: Sequence[Keyword] = ()


class Sources(NamedTuple):
    """The packets in which the owner may have written about a photo. For each file, sidecars come first."""

    served: list[list[Xmp]]  # of each file that this sidecar belongs to, a RAW file first
    related: list[Xmp]  # of the other half of a pair, if that has another sidecar

    @property
    def own(self) -> list[Xmp]:
        """All packets of the files that it serves."""
        return [packet for file in self.served for packet in file]


def merge(xmp: Xmp, sources: Sources, new: Description, picture: str, run: str, overwrite: bool) -> bool:
    """Bring a sidecar up to date in place. Returns whether an earlier caption was kept in place of a new one."""
    ledger = Ledger(xmp)
    has_tags_list = bool(xmp.texts(TAGS_LIST))
    packets = [*sources.own, *sources.related]
    if ledger.version == 1 and all(name in _MERGED or name.startswith("vlm:") for name in xmp.names()):
        _copy_other_properties(xmp, sources)
    if ledger.version == 1 and ledger.runs:
        for packet in (xmp, *packets):
            remove_garbled_keywords(packet)

    if ledger.is_outdated(picture):
        ledger.runs.clear()
        remove_our_keywords(xmp, ledger)
        for name in _TEXTS:
            xmp.remove_texts(name, partial(ledger.is_ours, name))
    elif overwrite and new.keywords:
        remove_our_keywords(xmp, ledger)
    is_repeat = run in ledger.runs and not overwrite
    keywords = () if is_repeat and not ledger.has_lost(SUBJECT) else new.keywords
    add_owners_keywords(xmp, ledger, packets, with_tags_list=has_tags_list or bool(keywords))
    add_our_keywords(xmp, ledger, keywords)

    is_kept = False
    for name in _TEXTS:
        text = storable(new.texts.get(name, ""))
        is_owners = _restore_owners_text(xmp, ledger, name, sources)
        if text and (is_owners or (xmp.texts(name) and not overwrite)):
            is_kept = not is_repeat
        elif text:
            xmp.set_text(name, text)
            ledger.mark(name, text)
    _mirror_caption(xmp, ledger, sources)
    ledger.runs.add(run)
    ledger.save(picture, (*_TEXTS, SUBJECT))
    return is_kept


def has_stale_mirror(xmp: Xmp) -> bool:
    """Whether the caption was edited by a program that does not know of its copy in tiff:ImageDescription."""
    mirror = xmp.texts(EXIF_DESCRIPTION)[:1]
    return bool(mirror) and Ledger(xmp).is_ours(EXIF_DESCRIPTION, mirror[0]) and mirror != xmp.texts(DESCRIPTION)[:1]


def _copy_other_properties(xmp: Xmp, sources: Sources) -> None:
    """Once there is a sidecar, digiKam ignores the picture's own rating, title, creator, faces and so on."""
    main = sources.served[0]
    for packet in (*sources.own, *sources.related):
        for name in sorted(packet.names() - xmp.names() - _MERGED):
            is_unrated = name == "xmp:Rating" and packet.texts(name) == ["0"]  # as cameras write it
            if not (_NEVER_COPIED.match(name) or is_unrated) and (packet in main or _ABOUT_THE_SCENE.match(name)):
                xmp.copy(packet, name)


def _restore_owners_text(xmp: Xmp, ledger: Ledger, name: str, sources: Sources) -> bool:
    """Give the property the owner's text, if there is one anywhere. Returns whether there is."""
    places = CAPTIONS if name == DESCRIPTION else (name,)
    xmp.remove_texts(name, is_stock_text)
    if xmp.texts(name) and not ledger.is_ours(name, xmp.texts(name)[0]):
        return True
    found = _owners_texts([xmp, *sources.own], places) or _owners_texts(sources.related, places)
    if not found:
        return False
    packet = found[0][0]
    if packet is not xmp and not xmp.texts(name):
        xmp.copy(packet, name)  # for its translations
    # Sources may differ, and some program has shown each so far.
    xmp.set_text(name, _joined(text for _, text in found))
    return True


def _owners_texts(packets: Sequence[Xmp], places: Sequence[str]) -> list[tuple[Xmp, str]]:
    """The packets that have a text of the owner's in one of these properties, each with its first."""
    found = []
    for packet in packets:
        ledger = Ledger(packet)
        for name in places:
            texts = meaningful_texts(packet, name)
            # digiKam repeats a caption, even ours, in each of these places.
            if texts and not any(ledger.is_ours(place, texts[0]) for place in (name, places[0])):
                found.append((packet, texts[0]))
                break
    return found


def _joined(texts: Iterable[str]) -> str:
    """One text under another, without any that the earlier ones already hold."""
    joined = ""
    for text in texts:
        if f"\n{text}\n" not in f"\n{joined}\n":
            joined = text if f"\n{joined}\n" in f"\n{text}\n" else f"{joined}\n{text}".strip()
    return joined


def _mirror_caption(xmp: Xmp, ledger: Ledger, sources: Sources) -> None:
    """Immich shows ImageDescription in preference to the caption, even if it is only the camera's name."""
    xmp.remove_texts(EXIF_DESCRIPTION, lambda text: is_stock_text(text) or ledger.is_ours(EXIF_DESCRIPTION, text))
    xmp.remove_texts(EXIF_DESCRIPTION, partial(ledger.is_ours, DESCRIPTION))
    if xmp.texts(EXIF_DESCRIPTION) or not xmp.texts(DESCRIPTION):
        return
    caption = xmp.texts(DESCRIPTION)[0]
    mirror = _joined([caption, *(text for _, text in _owners_texts(sources.own, [EXIF_DESCRIPTION]))])
    xmp.set_text(EXIF_DESCRIPTION, mirror)
    if mirror == caption:  # otherwise it also holds another text of the owner's, which Immich has shown so far
        ledger.mark(EXIF_DESCRIPTION, caption)
