"""Reads print with a DocTags model alone, where there is no text reader. Only its amount can be checked."""

from collections.abc import Sequence

from vlm_pipeline.tasks.read.blocks import UNREADABLE, Block, insert_in_order
from vlm_pipeline.tasks.read.page_model import PageModel
from vlm_pipeline.text_layer.boxes import Box
from vlm_pipeline.text_layer.layer import Word

LETTERS_PER_MARK = 1.15  # Neighbouring letters touch.
WRONG = 2  # Times more or fewer letters than a block's ink suggests.
SLACK = 30  # Letters, by which a box that is a little off may change the count.
MIN_MARKS, PARAGRAPH_MARKS = 8, 600  # Fewer are a speck or a page number, and more may have a structure of their own.
MAX_REGIONS = 12  # That are read again on one page.


def read_with_model_alone(model: PageModel, blocks: list[Block]) -> None:
    """Add the print that the blocks lack. What the model cannot read either is added as unreadable."""
    if not blocks:
        blocks += [block for band in model.bands() for block in _plausible(model, model.blocks(band))]
    letter = model.ink.print_height(model.ink.page)
    covered = [
        box.grown(0.7 * letter)
        for block in blocks
        if block.kind != "picture" or model.ink.count_in(block.box) < PARAGRAPH_MARKS / 2
        for box in ([word.box for word in block.all_words] if block.is_checked else [block.box])
    ]
    regions = [box for box in model.ink.print_outside(covered) if model.ink.count_in(box) >= MIN_MARKS]
    for number, region in enumerate(regions):
        found = _read_region(model, region) if number < MAX_REGIONS else []
        for block in found or [Block("text", region, [Word(UNREADABLE, region, 0, "model")])]:
            insert_in_order(blocks, block)


def fits_ink(model: PageModel, blocks: Sequence[Block], box: Box) -> bool:
    """Whether the blocks have roughly as many letters as are printed there."""
    letters = sum(letter.isalnum() for block in blocks for letter in block.text)
    expected = LETTERS_PER_MARK * model.ink.count_in(box)
    slack = min(max(expected, SLACK / 2), SLACK)
    return bool(letters and expected) and max(letters, expected) + slack <= WRONG * (min(letters, expected) + slack)


def _read_region(model: PageModel, region: Box) -> list[Block]:
    if model.ink.count_in(region) > PARAGRAPH_MARKS:
        found = _plausible(model, model.blocks(region.grown(model.ink.print_height(region)).within(model.ink.page)))
        if fits_ink(model, found, region):
            return found
    paragraph = model.paragraph(region)
    return _plausible(model, [paragraph] if paragraph else [])


def _plausible(model: PageModel, blocks: Sequence[Block]) -> list[Block]:
    """Leave out second readings of one place, and blocks that do not fit their ink. Their print is read again."""
    kept: list[Block] = []
    for block in blocks:
        if block.kind == "table" and not fits_ink(model, [block], block.box):  # The model often leaves a table empty.
            block = model.table(block.box) or block
        is_copy = any(
            each.kind == block.kind and each.box.holds(block.box) and block.box.holds(each.box) for each in kept
        )
        reach = block.box.grown(model.ink.print_height(block.box) / 2)
        if not is_copy and (block.kind in ("picture", "formula") or fits_ink(model, [block], reach)):
            block.is_checked = False
            kept.append(block)
    return kept
