"""A document as it was read, and its Markdown, HTML and JSON."""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal, cast

from vlm_pipeline.tasks.read.records import AMOUNT, BlockRecord, CellRecord, PageRecord, TextRecord
from vlm_pipeline.tasks.read.running_heads import RunningHeads

Format = Literal["markdown", "html", "json"]
SUFFIXES: dict[Format, str] = {"markdown": ".md", "html": ".html", "json": ".json"}
JSON_VERSION = 1
DOUBT = "[?]"  # In Markdown, after a doubtful word.

_UNCHECKED = "The model read it without the text reader, so words may be wrong or missing."
# Halves of surrogate pairs stand for the marks while the text around them is escaped. No word holds one.
_DOUBT_START, _DOUBT_END, _STRIKE_START, _STRIKE_END = map(chr, range(0xD800, 0xD804))
_AS_MARKDOWN = {_DOUBT_START: "", _DOUBT_END: DOUBT, _STRIKE_START: "~~", _STRIKE_END: "~~", "\ufffd": "[…]"}
_AS_HTML = {
    _DOUBT_START: '<mark title="Doubtful">',
    _DOUBT_END: "</mark>",
    _STRIKE_START: "<del>",
    _STRIKE_END: "</del>",
    "\ufffd": "[…]",
}
_INLINE_MARKUP = re.compile(r"[`*]|\\(?=[^\w\s]|_|$)|(?<!\w)_|_(?![^\W_])|\](?=[(\[:])|~(?=.*~)|\$(?=.*\$)")
_HTML_MARKUP = re.compile(r"<(?=[^\s\d=])|&(?=#?\w+;)")
_LINE_MARKUP = re.compile(r"^(?:(?=[#>+=|~-])|\d{1,9}(?=[.)](?:\s|$)))")
_HEAD = """<!DOCTYPE html>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{}</title>
<style>
body {{ max-width: 48em; margin: 2em auto; padding: 0 1em; font: 16px/1.5 system-ui, sans-serif; }}
table {{ border-collapse: collapse; margin: 1em 0; }} th, td {{ border: 1px solid #999; padding: 0.2em 0.6em; }}
.footnote, .caption, .page_header, .page_footer, figure {{ font-size: 0.9em; }}
.problem {{ color: #b00; }} section + section {{ border-top: 1px solid #ccc; }}
</style>
"""


@dataclass(frozen=True)
class Transcript:
    """A document that was read: its pages and blocks, and their text in three formats."""

    name: str
    pages: tuple[PageRecord, ...]

    @classmethod
    def of(cls, name: str, rows: Iterable[Mapping[str, Any]]) -> "Transcript":
        """Make one from the rows of a run.

        Args:
            name: The path of the file that was read.
            rows: A row for each page.
        """
        return cls(name, tuple(map(page_of, rows)))

    @property
    def blocks(self) -> list[BlockRecord]:
        """The blocks of all pages, in reading order."""
        return [block for page in self.pages for block in page["blocks"]]

    @property
    def problems(self) -> list[str]:
        """What the pages lack. It is empty if every page was read whole, even if single words are doubtful."""
        return [f"Page {page['page']}: {problem}" for page in self.pages for problem in page["problems"]]

    @property
    def markdown(self) -> str:
        """The text, with `[?]` after each doubtful word."""
        heads = RunningHeads()
        return "\n".join(filter(None, (page_markdown(page, heads) for page in self.pages)))

    @property
    def html(self) -> str:
        """A whole web page, with each doubtful word in a `<mark>`."""
        heads = RunningHeads()
        return _HEAD.format(html.escape(self.name)) + "".join(page_html(page, heads) for page in self.pages)

    @property
    def json(self) -> str:
        """One line, with `format_version`, `path`, `pages` and `blocks`."""
        pages = [{name: value for name, value in page.items() if name != "blocks"} for page in self.pages]
        record = {"format_version": JSON_VERSION, "path": self.name, "pages": pages, "blocks": self.blocks}
        return json.dumps(record, ensure_ascii=False) + "\n"


def page_of(row: Mapping[str, Any]) -> PageRecord:
    """The page in a run's row, which may be a failed one, or one that was stored before blocks had confidences."""
    blocks = []
    for stored in row.get("blocks", ()):
        block = {"doubtful": [], "confidence": 1.0 if row.get("method") == "text-layer" else None, **stored}
        if "cells" in block:
            block["cells"] = [{"doubtful": [], **cell} for cell in block["cells"]]
        blocks.append(cast(BlockRecord, stored | block))
    return {
        "page": row.get("page", 1),
        "width": row.get("width", 0),
        "height": row.get("height", 0),
        "unit": row.get("unit", "px"),
        "method": row.get("method", "none"),
        "problems": row.get("problems", [str(row.get("error"))]),
        "notes": row.get("notes", []),
        "blocks": blocks,
    }


def page_markdown(page: PageRecord, heads: RunningHeads | None = None) -> str:
    """One page. Give the pages of a document the same `heads`, so that a running head is shown only once."""
    parts = [f"> **Page {page['page']} was not read whole.** {_escaped(each)}" for each in page["problems"]]
    parts += [f"> **Page {page['page']} is unchecked.** {_UNCHECKED}"] * _is_unchecked(page)
    for is_list, blocks in _runs(page, heads):
        parts += ["\n".join(_list_lines(blocks))] if is_list else map(_block_markdown, blocks)
    return "\n\n".join(parts) + "\n" if parts else ""


def page_html(page: PageRecord, heads: RunningHeads | None = None) -> str:
    """One page as a `<section>`. `heads` is as for `page_markdown`."""
    parts = [f'<p class="problem">This page was not read whole. {html.escape(each)}</p>' for each in page["problems"]]
    parts += [f'<p class="problem">This page is unchecked. {_UNCHECKED}</p>'] * _is_unchecked(page)
    for is_list, blocks in _runs(page, heads):
        parts += [_list_html(blocks)] if is_list else map(_block_html, blocks)
    return "\n".join([f'<section data-page="{page["page"]}">', *parts, "</section>\n"])


def _is_unchecked(page: PageRecord) -> bool:
    return any(block["confidence"] is None for block in page["blocks"])


def _runs(page: PageRecord, heads: RunningHeads | None) -> Iterator[tuple[bool, list[BlockRecord]]]:
    heads = heads or RunningHeads()
    body = (
        block
        for block in page["blocks"]
        if block["kind"] != "line_numbers"
        and (block["kind"] not in ("page_header", "page_footer") or heads.is_new(block["text"], page["page"]))
    )
    return ((is_list, list(run)) for is_list, run in groupby(body, lambda block: block["kind"] == "list_item"))


def _marked(record: TextRecord) -> str:
    """The text with its struck-out words put back, and with placeholders for the marks."""
    text = record["text"]
    marks = [(word["start"] + len(word["text"]), 0, _DOUBT_END) for word in record["doubtful"]]
    marks += [(word["start"], 2, _DOUBT_START) for word in record["doubtful"]]
    for start, words in groupby(record.get("struck", ()), lambda word: word["start"]):
        struck = " ".join(word["text"] for word in words)
        marks.append((start, 1, f" {_STRIKE_START}{struck}{_STRIKE_END} "))
    for at, _, mark in sorted(marks, reverse=True):
        text = text[:at] + mark + text[at:]
    return text


def _markdown(record: TextRecord, escape: Callable[[str], str]) -> str:
    text = escape(_marked(record).replace(_DOUBT_START, "").replace(f"\ufffd{_DOUBT_END}", "\ufffd"))
    if "struck" in record:
        text = re.sub(r"(?<!\\)~", r"\\~", text)
    return text.translate(str.maketrans(_AS_MARKDOWN))


def _html(record: TextRecord, quote: bool = True) -> str:
    text = _marked(record)
    return html.escape(" ".join(text.split()) if "struck" in record else text, quote).translate(str.maketrans(_AS_HTML))


def _inline(text: str) -> str:
    text = _INLINE_MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return _HTML_MARKUP.sub(lambda found: html.escape(found[0]), text)


def _escaped(text: str) -> str:
    """Escape only what Markdown would act on, so that the file stays easy to read."""
    return _LINE_MARKUP.sub(r"\g<0>\\", _inline(text))


def _heading_level(block: BlockRecord) -> int:
    return 1 if block["kind"] == "title" else min(int(block["level"]) + 1, 6)


def _block_markdown(block: BlockRecord) -> str:
    text, doubt = block["text"], f"\n{DOUBT}" * bool(block["doubtful"])
    match block["kind"]:
        case "title" | "heading":
            return "#" * _heading_level(block) + " " + re.sub(r"#$", r"\\#", _markdown(block, _inline))
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return fence + re.sub(r"[^\w+#-]", "", block.get("language", "")) + f"\n{text}\n{fence}{doubt}"
        case "formula":  # the same to LaTeX, but no tag or link to a renderer that lacks it
            latex = " ".join(text.split()).replace("<", "< ").replace("](", "] (").replace("$$", "$ $")
            return f"$${latex}$${doubt}"
        case "picture":
            return f"<!-- picture -->\n\n{_markdown(block, _escaped)}".strip()
        case "table":
            return _table_markdown(block["cells"])
    return _markdown(block, _escaped)


def _depths(items: list[BlockRecord]) -> Iterator[tuple[int, BlockRecord]]:
    depth = 0
    for item in items:
        depth = min(item["level"], depth + 1)
        yield depth, item


def _list_lines(items: list[BlockRecord]) -> Iterator[str]:
    indents = [0]
    for depth, item in _depths(items):
        marker = item.get("marker", "")
        is_number = re.fullmatch(r"\d{1,9}[.)]", marker)
        start = f"{marker} " if is_number else "- "
        indents[depth:] = [indents[depth - 1] + len(start)]
        text = (
            _markdown(item, _escaped) if is_number or not marker else f"{_escaped(marker)} {_markdown(item, _inline)}"
        )
        yield " " * indents[depth - 1] + start + text


def _list_html(items: list[BlockRecord]) -> str:
    text, before = "", 0
    for depth, item in _depths(items):
        text += "<ul>" if depth > before else "</li>" + "</ul></li>" * (before - depth)
        marker = item.get("marker", "")
        style = ' style="list-style: none"' if marker else ""
        text += f"\n<li{style}>" + f"{html.escape(marker)} {_html(item)}".strip()
        before = depth
    return text + "</li></ul>" * before


def _block_html(block: BlockRecord) -> str:
    text, kind = _html(block), block["kind"]
    match kind:
        case "title" | "heading":
            return f'<h{_heading_level(block)} dir="auto">{text}</h{_heading_level(block)}>'
        case "code":
            return f"<pre><code>{text}</code></pre>"
        case "picture":
            return f"<figure>[Picture] {text}</figure>"
        case "table":
            return _table_html(block["cells"])
    return f'<p class="{kind}" dir="auto">{text}</p>'


def _by_row(cells: list[CellRecord]) -> list[list[CellRecord]]:
    rows: list[list[CellRecord]] = [[] for _ in range(max(cell["row"] + cell["rows"] for cell in cells))]
    for cell in cells:
        rows[cell["row"]].append(cell)
    return rows


def _table_markdown(cells: list[CellRecord]) -> str:
    if any(cell["rows"] * cell["columns"] > 1 for cell in cells):  # pipes cannot merge cells
        return _table_html(cells)
    rows = [[_markdown(cell, _inline).replace("|", "\\|") for cell in row] for row in _by_row(cells)]
    width = max(map(len, rows))
    if not cells[0]["is_header"] and any(map(AMOUNT.search, rows[0])):  # Markdown has no table without a header.
        rows.insert(0, [])
    rows.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in rows)


def _table_html(cells: list[CellRecord]) -> str:
    def tagged(cell: CellRecord) -> str:
        tag, spans = "th" if cell["is_header"] else "td", {"rowspan": cell["rows"], "colspan": cell["columns"]}
        attributes = "".join(f' {name}="{count}"' for name, count in spans.items() if count > 1)
        return f"<{tag}{attributes}>{_html(cell, quote=False)}</{tag}>"

    return "\n".join(["<table>", *(f"<tr>{''.join(map(tagged, row))}</tr>" for row in _by_row(cells)), "</table>"])
