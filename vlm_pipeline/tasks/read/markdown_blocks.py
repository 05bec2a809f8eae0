"""The blocks of an answer in Markdown, which is what a model that knows no DocTags is asked for."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token

from vlm_pipeline.tasks.read.blocks import Block, Box, Cell

_FENCED = re.compile(r"\s*```(?:markdown|md)\n(.*?)(?:```\s*)?", re.DOTALL)


def parse_markdown(answer: str, shown: Box) -> list[Block]:
    """Such a model gives no boxes, so each block gets that of all it was `shown`."""
    tokens = MarkdownIt("js-default").parse(whole[1] if (whole := _FENCED.fullmatch(answer)) else answer)
    blocks: list[Block] = []
    depth = row = column = 0
    for at, token in enumerate(tokens):
        depth += token.nesting if token.type.startswith("list_item") else 0
        if token.type == "table_open":
            blocks.append(Block("table", shown))
            row = 0
        elif token.type == "tr_close":
            row, column = row + 1, 0
        elif token.type in ("fence", "code_block"):
            blocks.append(Block("code", shown, token.content.strip("\n"), marker=token.info))
        elif token.type == "inline" and (opening := tokens[at - 1]).tag in ("th", "td"):
            blocks[-1].cells.append(Cell(_words(token), row, column, is_header=opening.tag == "th"))
            column += 1
        elif token.type == "inline":
            blocks.append(_prose(token, opening, tokens[at - 2] if depth else None, depth, shown))
    return blocks


def _prose(inline: Token, opening: Token, item: Token | None, depth: int, box: Box) -> Block:
    if formula := re.fullmatch(r"\$\$(.+)\$\$", inline.content, re.DOTALL):
        return Block("formula", box, formula[1].strip())
    if opening.type == "heading_open":
        level = int(opening.tag[1]) - 1
        return Block("heading" if level else "title", box, _words(inline), max(level, 1))
    if item and item.type == "list_item_open":
        return Block("list_item", box, _words(inline), depth, item.info and item.info + item.markup)
    return Block("text", box, _words(inline))


def _words(inline: Token) -> str:
    return "".join(" " if each.type.endswith("break") else each.content for each in inline.children or ()).strip()
