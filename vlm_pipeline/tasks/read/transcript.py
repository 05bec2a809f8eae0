"""A document as it was read, and its Markdown, HTML and JSON."""

import html
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from vlm_pipeline.tasks.read.blocks import FURNITURE

Json = dict[str, Any]
Format = Literal["markdown", "html", "json"]
SUFFIXES: dict[Format, str] = {"markdown": ".md", "html": ".html", "json": ".json"}
JSON_VERSION = 1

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
.footnote, .caption, figure {{ font-size: 0.9em; }}
.problem {{ color: #b00; }} section + section {{ border-top: 1px solid #ccc; }}
</style>
"""


@dataclass(frozen=True)
class Transcript:
    """What `Model.read` gives."""

    name: str
    pages: tuple[Json, ...]  # each has `page`, `width`, `height`, `unit`, `method`, `problems`, `notes` and `blocks`

    @classmethod
    def of(cls, name: str, rows: Iterable[Json]) -> "Transcript":
        return cls(name, tuple(map(page_of, rows)))

    @property
    def blocks(self) -> list[Json]:
        return [block for page in self.pages for block in page["blocks"]]

    @property
    def problems(self) -> list[str]:
        """Empty if every page was read whole."""
        return [f"Page {page['page']}: {problem}" for page in self.pages for problem in page["problems"]]

    @property
    def markdown(self) -> str:
        return "\n".join(filter(None, map(page_markdown, self.pages)))

    @property
    def html(self) -> str:
        return _HEAD.format(html.escape(self.name)) + "".join(map(page_html, self.pages))

    @property
    def json(self) -> str:
        pages = [{name: value for name, value in page.items() if name != "blocks"} for page in self.pages]
        record = {"format_version": JSON_VERSION, "path": self.name, "pages": pages, "blocks": self.blocks}
        return json.dumps(record, ensure_ascii=False) + "\n"


def page_of(row: Json) -> Json:
    """Of a run's row, which may be a failed one."""
    failed = {
        "width": 0,
        "height": 0,
        "unit": "px",
        "method": "none",
        "problems": [str(row.get("error"))],
        "notes": [],
        "blocks": [],
    }
    return {"page": row.get("page", 1)} | {name: row.get(name, value) for name, value in failed.items()}


def page_markdown(page: Json) -> str:
    parts = [f"> **Page {page['page']} was not read whole.** {_escaped(each)}" for each in page["problems"]]
    for is_list, blocks in _runs(page):
        parts += ["\n".join(_list_lines(blocks))] if is_list else map(_block_markdown, blocks)
    return "\n\n".join(parts) + "\n" if parts else ""


def page_html(page: Json) -> str:
    parts = [f'<p class="problem">This page was not read whole. {html.escape(each)}</p>' for each in page["problems"]]
    for is_list, blocks in _runs(page):
        parts += [_list_html(blocks)] if is_list else map(_block_html, blocks)
    return "\n".join([f'<section data-page="{page["page"]}">', *parts, "</section>\n"])


def _runs(page: Json) -> Iterator[tuple[bool, list[Json]]]:
    body = (block for block in page["blocks"] if block["kind"] not in FURNITURE)
    return ((is_list, list(run)) for is_list, run in groupby(body, lambda block: block["kind"] == "list_item"))


def _inline(text: str) -> str:
    text = _INLINE_MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
    return _HTML_MARKUP.sub(lambda found: html.escape(found[0]), text)


def _escaped(text: str) -> str:
    """Only what Markdown would act on, so that the file stays easy to read."""
    return _LINE_MARKUP.sub(r"\g<0>\\", _inline(text))


def _heading_level(block: Json) -> int:
    return 1 if block["kind"] == "title" else min(int(block["level"]) + 1, 6)


def _block_markdown(block: Json) -> str:
    text: str = block["text"]
    match block["kind"]:
        case "title" | "heading":
            return "#" * _heading_level(block) + " " + re.sub(r"#$", r"\\#", _inline(text))
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
            return fence + re.sub(r"[^\w+#-]", "", block.get("language", "")) + f"\n{text}\n{fence}"
        case "formula":  # the same to LaTeX, but no tag or link to a renderer that lacks it
            return "$$" + " ".join(text.split()).replace("<", "< ").replace("](", "] (").replace("$$", "$ $") + "$$"
        case "picture":
            return f"<!-- picture -->\n\n{_escaped(text)}".strip()
        case "table":
            return _table_markdown(block["cells"])
    return _escaped(text)


def _depths(items: list[Json]) -> Iterator[tuple[int, Json]]:
    depth = 0
    for item in items:
        yield (depth := min(item["level"], depth + 1)), item


def _list_lines(items: list[Json]) -> Iterator[str]:
    indents = [0]
    for depth, item in _depths(items):
        is_number = re.fullmatch(r"\d{1,9}[.)]", marker := item.get("marker", ""))
        start, text = (f"{marker} ", item["text"]) if is_number else ("- ", f"{marker} {item['text']}")
        indents[depth:] = [indents[depth - 1] + len(start)]
        yield " " * indents[depth - 1] + start + _escaped(text)


def _list_html(items: list[Json]) -> str:
    text, before = "", 0
    for depth, item in _depths(items):
        text += "<ul>" if depth > before else "</li>" + "</ul></li>" * (before - depth)
        style = ' style="list-style: none"' if (marker := item.get("marker", "")) else ""
        text, before = f"{text}\n<li{style}>" + html.escape(f"{marker} {item['text']}".strip()), depth
    return text + "</li></ul>" * before


def _block_html(block: Json) -> str:
    text, kind = html.escape(block["text"]), block["kind"]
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


def _by_row(cells: list[Json]) -> list[list[Json]]:
    rows: list[list[Json]] = [[] for _ in range(max(cell["row"] + cell["rows"] for cell in cells))]
    for cell in cells:
        rows[cell["row"]].append(cell)
    return rows


def _table_markdown(cells: list[Json]) -> str:
    if any(cell["rows"] * cell["columns"] > 1 for cell in cells):  # pipes cannot merge cells
        return _table_html(cells)
    rows = [[_inline(cell["text"]).replace("|", "\\|") for cell in row] for row in _by_row(cells)]
    width = max(map(len, rows))
    rows.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in rows)


def _table_html(cells: list[Json]) -> str:
    def tagged(cell: Json) -> str:
        tag, spans = "th" if cell["is_header"] else "td", {"rowspan": cell["rows"], "colspan": cell["columns"]}
        attributes = "".join(f' {name}="{count}"' for name, count in spans.items() if count > 1)
        return f"<{tag}{attributes}>{html.escape(cell['text'], quote=False)}</{tag}>"

    return "\n".join(["<table>", *(f"<tr>{''.join(map(tagged, row))}</tr>" for row in _by_row(cells)), "</table>"])
