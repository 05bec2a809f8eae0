"""An XMP packet, changed in place so that whatever else it holds survives."""

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from lxml import etree

from vlm_pipeline.errors import InputError

NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
    "photoshop": "http://ns.adobe.com/photoshop/1.0/",
    "tiff": "http://ns.adobe.com/tiff/1.0/",
    "exif": "http://ns.adobe.com/exif/1.0/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "xmpRights": "http://ns.adobe.com/xap/1.0/rights/",
    "xmpNote": "http://ns.adobe.com/xmp/note/",
    "mwg-rs": "http://www.metadataworkinggroup.com/schemas/regions/",
    "darktable": "http://darktable.sf.net/",
    "vlm": "urn:vlm-pipeline:xmp:1/",
}
DESCRIPTION, TITLE, ALT_TEXT, SUBJECT = "dc:description", "dc:title", "Iptc4xmpCore:AltTextAccessibility", "dc:subject"
EXIF_DESCRIPTION, COMMENT = "tiff:ImageDescription", "exif:UserComment"
HIERARCHY, TAGS_LIST = "lr:hierarchicalSubject", "digiKam:TagsList"
# The kind of list that each property is. The others hold plain text.
_KINDS = {
    **dict.fromkeys((DESCRIPTION, TITLE, ALT_TEXT, EXIF_DESCRIPTION, COMMENT, "dc:rights"), "Alt"),
    **dict.fromkeys((SUBJECT, HIERARCHY, "photoshop:SupplementalCategories"), "Bag"),
    **dict.fromkeys((TAGS_LIST, "dc:creator"), "Seq"),
}
_PREFIXES = {uri: prefix for prefix, uri in NAMESPACES.items()}
_LANGUAGE, _DEFAULT = "{http://www.w3.org/XML/1998/namespace}lang", "x-default"
_RDF = f'<rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}">\n</rdf:RDF>'
_EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/">\n{_RDF}\n</x:xmpmeta>'.encode()

Element = Any  # lxml has no type information


class Xmp:
    """Properties are named by their usual prefix, as in dc:subject."""

    def __init__(self, data: bytes = b"") -> None:
        try:
            root = etree.fromstring(data.lstrip() or _EMPTY, etree.XMLParser(resolve_entities=False, no_network=True))
        except etree.XMLSyntaxError as error:
            raise InputError(f"it is not well-formed XML ({error.msg})") from None
        self._tree, rdf = root.getroottree(), next(root.iter(_tag("rdf:RDF")), None)
        if rdf is None or self._tree.docinfo.doctype:
            raise InputError("it is not XMP")
        self._rdf = rdf

    def texts(self, name: str) -> list[str]:
        """A property's items, with the default language's first."""
        found = [each.get(_tag(name)) for each in self._descriptions()]
        for element in self._properties(name):
            items = sorted(element.iter(_tag("rdf:li")), key=lambda item: item.get(_LANGUAGE, _DEFAULT) != _DEFAULT)
            found += [each.text for each in items or [element]]
        return [text.strip() for text in found if text and text.strip()]

    def set_text(self, name: str, text: str) -> None:
        """Set a plain property, or the default language of a translated one."""
        if name not in _KINDS:
            self.remove(name)
            self._new_property(name).text = storable(text)
            return
        container = self._container(name)
        item = next((each for each in container if each.get(_LANGUAGE) == _DEFAULT), None)
        if item is None:
            container.insert(0, item := etree.Element(_tag("rdf:li"), {_LANGUAGE: _DEFAULT}))
        item.text = storable(text)

    def add_items(self, name: str, items: Iterable[str]) -> list[str]:
        """Add to a list what it lacks, whatever the case. Returns the items that were new."""
        known = {"", *(each.casefold() for each in self.texts(name))}
        new = list({each.casefold(): each for each in map(storable, items) if each.casefold() not in known}.values())
        for text in new:
            etree.SubElement(self._container(name), _tag("rdf:li")).text = text
        return new

    def fill(self, name: str, texts: list[str]) -> None:
        """Give a property these texts, unless it has a value."""
        texts = list(filter(None, map(storable, texts)))
        if not texts or self.texts(name):
            return
        if _KINDS.get(name, "Alt") == "Alt":
            self.set_text(name, texts[0])
        else:
            self.add_items(name, texts)

    def remove(self, name: str) -> None:
        """Remove a property whole."""
        for description in self._descriptions():
            description.attrib.pop(_tag(name), None)
        for element in self._properties(name):
            element.getparent().remove(element)

    def remove_texts(self, name: str, is_unwanted: Callable[[str], bool]) -> None:
        """Remove items or translations from a property, and the property if none is left."""
        texts = self.texts(name)
        unwanted = set(filter(is_unwanted, texts))
        if unwanted and unwanted.issuperset(texts):
            self.remove(name)
        for item in [item for each in self._properties(name) for item in each.iter(_tag("rdf:li"))]:
            if (item.text or "").strip() in unwanted:
                item.getparent().remove(item)

    def names(self) -> set[str]:
        """The properties that it has. One of an unknown namespace is named {uri}name."""
        tags = [tag for each in self._descriptions() for tag in (*each.attrib, *(c.tag for c in each.iterfind("*")))]
        names = (_name(tag) for tag in tags if tag.startswith("{"))  # old packets have a bare `about`
        return {name for name in names if not name.startswith(("rdf:", _LANGUAGE))}

    def copy(self, source: "Xmp", name: str) -> None:
        """Take a property from another packet, with all its translations and structure."""
        self.remove(name)
        for description in source._descriptions():
            if _tag(name) in description.attrib:
                namespace = etree.QName(_tag(name)).namespace
                prefixes = {prefix: uri for prefix, uri in description.nsmap.items() if uri == namespace}
                etree.SubElement(self._parent(), _tag(name), nsmap=prefixes).text = description.get(_tag(name))
                return
        self._parent().extend(map(deepcopy, source._properties(name)[:1]))

    def to_bytes(self) -> bytes:
        """The packet as a UTF-8 file."""
        return bytes(etree.tostring(self._tree, encoding="utf-8")) + b"\n"

    def _descriptions(self) -> list[Element]:
        return list(self._rdf.iterchildren(_tag("rdf:Description")))

    def _properties(self, name: str) -> list[Element]:
        return [each for description in self._descriptions() for each in description.iterchildren(_tag(name))]

    def _parent(self) -> Element:
        """Where new properties go."""
        if not self._descriptions():
            etree.SubElement(self._rdf, _tag("rdf:Description"), {_tag("rdf:about"): ""})
        return self._descriptions()[0]

    def _new_property(self, name: str) -> Element:
        prefix = name.partition(":")[0]
        element = etree.SubElement(self._parent(), _tag(name), nsmap={prefix: NAMESPACES[prefix]})
        element.tail = "\n"
        return element

    def _container(self, name: str) -> Element:
        """A property that was written as plain text or as an attribute becomes a list that holds that text."""
        element, kind = next(iter(self._properties(name)), None), _KINDS.get(name, "Bag")
        if element is not None and (lists := list(element.iterchildren(*map(_tag, ("rdf:Alt", "rdf:Bag", "rdf:Seq"))))):
            return lists[0]
        before = self.texts(name)
        self.remove(name)
        container = etree.SubElement(self._new_property(name), _tag(f"rdf:{kind}"))
        for text in before:
            etree.SubElement(container, _tag("rdf:li"), {_LANGUAGE: _DEFAULT} if kind == "Alt" else {}).text = text
        return container


def storable(text: str) -> str:
    """XML cannot hold control characters or half a surrogate pair."""
    return "".join(
        each
        for each in text
        if each in "\n\t" or " " <= each < "\ud800" or "\ue000" <= each < "\ufffe" or each > "\uffff"
    ).strip()


def _tag(name: str) -> str:
    prefix, _, local = name.partition(":")
    return f"{{{NAMESPACES[prefix]}}}{local}" if prefix in NAMESPACES and local else name


def _name(tag: str) -> str:
    parts = etree.QName(tag)
    return f"{_PREFIXES[parts.namespace]}:{parts.localname}" if parts.namespace in _PREFIXES else tag
