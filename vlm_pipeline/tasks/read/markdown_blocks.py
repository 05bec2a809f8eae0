"""The blocks of an answer in Markdown, which is what a model that knows no DocTags is asked for."""

import re

from markdown_it import MarkdownIt
from markdown_it.token import Token

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.blocks import Block, Cell, written_words
from vlm_pipeline.text_layer.layer import Word

_FENCED = re.compile(r"\s*```(?:markdown|md)\n(.*?)(?:```\s*)?", re.DOTALL)


def parse_markdown(answer: str, shown: Box) -> list[Block]:
    """Such a model gives no boxes, so each block gets that of all it was `shown`."""
    fenced = _FENCED.fullmatch(answer)
    tokens = MarkdownIt("js-default").parse(fenced[1] if fenced else answer)
    blocks: list[Block] = []
    depth = row = column = 0
    for at, token in enumerate(tokens):
        depth += token.nesting if token.type.startswith("list_item") else 0
        if token.type == "table_open":
            blocks.append(Block("table", shown))
            row = 0
        elif token.type == "tr_close":
            row, column = row + 1, 0
        elif token.type in ("fence", "code_block") and token.content.strip():
            blocks.append(
                Block("code", shown, [Word(token.content.strip("\n"), shown, origin="model")], marker=token.info)
            )
        elif token.type == "inline" and tokens[at - 1].tag in ("th", "td"):
            blocks[-1].cells.append(Cell(_words(token, shown), row, column, is_header=tokens[at - 1].tag == "th"))
            column += 1
        elif token.type == "inline":
            blocks.append(_prose(token, tokens[at - 1], tokens[at - 2] if depth else None, depth, shown))
    return blocks


def _prose(inline: Token, opening: Token, item: Token | None, depth: int, box: Box) -> Block:
    formula = re.fullmatch(r"\$\$\s*(\S.*?)\s*\$\$", inline.content, re.DOTALL)
    if formula:
        return Block("formula", box, [Word(formula[1], box, origin="model")])
    if opening.type == "heading_open":
        level = int(opening.tag[1]) - 1
        return Block("heading" if level else "title", box, _words(inline, box), max(level, 1))
    if item and item.type == "list_item_open":
        return Block("list_item", box, _words(inline, box), depth, item.info and item.info + item.markup)
    return Block("text", box, _words(inline, box))


def _words(inline: Token, box: Box) -> list[Word]:
    text = "".join(" " if each.type.endswith("break") else each.content for each in inline.children or ())
    return written_words(text, box)
