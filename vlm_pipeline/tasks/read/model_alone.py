"""Reads print with a DocTags model alone, where there is no text reader. Only its amount can be checked."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from vlm_pipeline.images.boxes import Box
from vlm_pipeline.tasks.read.blocks import UNREADABLE, Block
from vlm_pipeline.tasks.read.doctags import LOOP_BLOCKS, LOOP_LETTERS
from vlm_pipeline.tasks.read.page_model import PageModel
from vlm_pipeline.text_layer.layer import Word

LETTERS_PER_MARK = 1.15  # Neighbouring letters touch.
WRONG = 2  # Times more or fewer letters than the ink suggests.
SLACK = 30  # Letters, by which a box that is a little off may change the count.
MIN_MARKS, PICTURE_MARKS = 8, 300  # Fewer are a speck or a page number, and more are not a picture's labels.
MAX_REGIONS = 12  # That are read again on one page.


def read_with_model_alone(model: PageModel, blocks: list[Block]) -> None:
    """Add the print that the blocks lack. What the model cannot read either is added as unreadable."""
    if not blocks:
        by_place = {block.box: block for band in model.bands() for block in model.blocks(band)}
        found = [_with_cells(model, block) for block in by_place.values()]
        counts = Counter(block.text for block in found if len(block.text) > LOOP_LETTERS)
        kept = (block for block in found if counts[block.text] < LOOP_BLOCKS and not block.is_empty)
        blocks += [replace(block, is_checked=False) for block in kept]
    letter = model.ink.print_height(model.ink.page)
    covered = [
        box.grown(0.7 * letter)
        for block in blocks
        if block.kind != "picture" or model.ink.count_in(block.box) < PICTURE_MARKS
        for box in ([word.box for word in block.all_words] if block.is_checked else [block.box])
    ]
    regions = [box for box in model.ink.print_outside(covered) if model.ink.count_in(box) >= MIN_MARKS]
    for number, region in enumerate(regions):
        paragraph = model.paragraph(region) if number < MAX_REGIONS else None
        if paragraph and fits_ink(model, [paragraph], region):
            _insert_in_order(blocks, replace(paragraph, is_checked=False))
        else:
            _insert_in_order(blocks, Block("text", region, [Word(UNREADABLE, region, 0, "model")]))


def fits_ink(model: PageModel, blocks: Sequence[Block], box: Box) -> bool:
    """Whether the blocks have roughly as many letters as are printed there."""
    letters = sum(letter.isalnum() for block in blocks for letter in block.text)
    expected = LETTERS_PER_MARK * model.ink.count_in(box)
    slack = min(max(expected, SLACK / 2), SLACK)
    return bool(letters and expected) and max(letters, expected) + slack <= WRONG * (min(letters, expected) + slack)


def _with_cells(model: PageModel, block: Block) -> Block:
    """The model often leaves a table empty, and fills it when it is asked for that table alone."""
    if block.kind == "table" and not fits_ink(model, [block], block.box):
        return model.table(block.box) or block
    return block


def _insert_in_order(blocks: list[Block], new: Block) -> None:
    """Put a block after the last one above it in its column, or else before the first that reaches lower down."""
    above = [
        at
        for at, each in enumerate(blocks)
        if each.box.shares_columns(new.box) and each.box.top <= new.box.top and each.kind != "page_footer"
    ]
    lower = (at for at, each in enumerate(blocks) if each.box.bottom > new.box.top and each.box.right > new.box.left)
    blocks.insert(above[-1] + 1 if above else next(lower, len(blocks)), new)
