"""An XMP packet, changed in place so that whatever else it holds survives."""

from collections.abc import Iterable
from typing import Any

from lxml import etree

from vlm_pipeline.errors import InputError

NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "lr": "http://ns.adobe.com/lightroom/1.0/",
    "digiKam": "http://www.digikam.org/ns/1.0/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "vlm": "urn:vlm-pipeline:xmp:1/",
}
DESCRIPTION, TITLE, ALT_TEXT, SUBJECT = "dc:description", "dc:title", "Iptc4xmpCore:AltTextAccessibility", "dc:subject"
_LANGUAGE, _DEFAULT = "{http://www.w3.org/XML/1998/namespace}lang", "x-default"
_RDF = f'<rdf:RDF xmlns:rdf="{NAMESPACES["rdf"]}">\n</rdf:RDF>'
_EMPTY = f'<x:xmpmeta xmlns:x="adobe:ns:meta/">\n{_RDF}\n</x:xmpmeta>'.encode()

Element = Any  # lxml has no type information


class Xmp:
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
        """In the default language."""
        container = self._container(name, "Alt")
        item = next((each for each in container if each.get(_LANGUAGE) == _DEFAULT), None)
        if item is None:
            container.insert(0, item := etree.Element(_tag("rdf:li"), {_LANGUAGE: _DEFAULT}))
        item.text = storable(text)

    def add_items(self, name: str, kind: str, items: Iterable[str]) -> list[str]:
        """Gives those that were new. `kind` is Bag or Seq."""
        known = {each.casefold() for each in self.texts(name)}
        new = list({each.casefold(): each for each in map(storable, items) if each.casefold() not in known}.values())
        for text in new:
            etree.SubElement(self._container(name, kind), _tag("rdf:li")).text = text
        return new

    def remove_items(self, name: str, items: Iterable[str]) -> None:
        unwanted = set(items)
        for item in [
            item for each in self._properties(name) for item in each.iter(_tag("rdf:li")) if item.text in unwanted
        ]:
            item.getparent().remove(item)

    def to_bytes(self) -> bytes:
        return bytes(etree.tostring(self._tree, encoding="utf-8")) + b"\n"

    def _descriptions(self) -> list[Element]:
        return list(self._rdf.iterchildren(_tag("rdf:Description")))

    def _properties(self, name: str) -> list[Element]:
        return [each for description in self._descriptions() for each in description.iterchildren(_tag(name))]

    def _container(self, name: str, kind: str) -> Element:
        """A property that was written as plain text or as an attribute becomes a list that holds that text."""
        element, prefix = next(iter(self._properties(name)), None), name.partition(":")[0]
        if element is not None and (lists := list(element.iterchildren(*map(_tag, ("rdf:Alt", "rdf:Bag", "rdf:Seq"))))):
            return lists[0]
        before = self.texts(name)
        for description in self._descriptions():
            description.attrib.pop(_tag(name), None)
        if element is None:
            parent = next(iter(self._descriptions()), None)
            if parent is None:
                parent = etree.SubElement(self._rdf, _tag("rdf:Description"), {_tag("rdf:about"): ""})
            element = etree.SubElement(parent, _tag(name), nsmap={prefix: NAMESPACES[prefix]})
        element.text, element.tail = None, element.tail or "\n"
        container = etree.SubElement(element, _tag(f"rdf:{kind}"))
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
    return f"{{{NAMESPACES[prefix]}}}{local}"
