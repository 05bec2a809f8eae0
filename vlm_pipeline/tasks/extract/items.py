"""The lines of a bill: what was bought, how many, and for how much."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import combinations, permutations

from vlm_pipeline.tasks.extract.arithmetic import CENT
from vlm_pipeline.tasks.extract.candidates import PERCENTAGE, Candidate
from vlm_pipeline.tasks.extract.conventions import sign_pattern
from vlm_pipeline.tasks.extract.document import Excerpt, PrintedDocument, PrintedRow
from vlm_pipeline.tasks.extract.terms import is_column_heading

_ENDS_ITEMS = {"total", "subtotal", "amount_due"}
_NEVER_ITEMS = {*_ENDS_ITEMS, "tax", "rounding", "service"}
_PAYMENTS = {"cash", "payment", "change", "tip"}
_MAX_LEFT_OUT = 2  # lines that may be left out to meet a sum
_MAX_LINES_SEARCHED = 40


@dataclass(frozen=True)
class LineItem:
    description: str | None
    quantity: Decimal | None
    unit_price: Decimal | None
    amount: Decimal
    excerpt: Excerpt


def find_items(
    document: PrintedDocument, amounts: Sequence[Candidate], sums: Sequence[Decimal]
) -> tuple[list[LineItem], bool]:
    """The items, and whether they add up to one of `sums`."""
    by_row = defaultdict(list)
    for amount in amounts:
        by_row[amount.row.index].append(amount)
    priced = _priced_rows(document, by_row)
    items = _described([_item(document.rows[index], by_row[index]) for index in priced], document, by_row)
    kept = _adding_up(items, sums)
    return (items, False) if kept is None else (kept, True)


def _priced_rows(document: PrintedDocument, by_row: dict[int, list[Candidate]]) -> list[int]:
    """The rows that end in the column of amounts, from the table's heading to its first total."""
    has_money = any(each.is_money for row in by_row.values() for each in row)
    priced = {index: row for index, row in sorted(by_row.items()) if _has_price(row, has_money)}
    names = {index: (_money(row) or row[-1:])[0].named_in_row for index, row in priced.items()}
    totals = [index for index in priced if names[index] in _ENDS_ITEMS]
    headings = [row.index for row in document.rows if row.index not in priced and is_column_heading(row.text)]
    # A heading after the last total is that of a table of taxes.
    start = next((index for index in headings if not totals or index < totals[-1]), -1)
    for first in (start, -1):
        rows = [index for index in priced if index > first and names[index] not in _NEVER_ITEMS]
        end = next((index for index in totals if rows and index > rows[0]), None)
        if end is None:  # before a total, "card" or "bar" is something that was bought
            rows = [index for index in rows if names[index] not in _PAYMENTS]
        rows = [index for index in rows if (end is None and not totals) or (end is not None and index < end)]
        if rows:
            return _in_last_column([_price(priced[index]) for index in rows])
    return []


def _has_price(numbers: list[Candidate], has_money: bool) -> bool:
    """A price after @ is that of one unit."""
    last = (_money(numbers) if has_money else numbers)[-1:]
    return any(
        not each.row.text[: each.number.start].rstrip().endswith("@") or each is not numbers[-1]
        for each in last
        if each.number
    )


def _in_last_column(prices: list[Candidate]) -> list[int]:
    edges: dict[int, float] = defaultdict(float)
    for price in prices:
        edges[price.row.page] = max(edges[price.row.page], price.excerpt.box.right)
    boxes = [(price.row, price.excerpt.box) for price in prices]
    return [row.index for row, box in boxes if edges[row.page] - box.right < max(box.width, 3 * box.height)]


def _money(amounts: list[Candidate]) -> list[Candidate]:
    return [each for each in amounts if each.is_money]


def _price(numbers: list[Candidate]) -> Candidate:
    """The last figure that may be one. A whole number after it is a tax code."""
    fractions = [each for each in numbers if each.is_money or (each.number and each.number.decimal_mark)]
    return (fractions or numbers)[-1]


def _item(row: PrintedRow, numbers: list[Candidate]) -> LineItem:
    price = _price(numbers)
    others = numbers[: numbers.index(price)]
    factors = _factors(others, price.value)
    quantity, unit_price = (factors[0].value, factors[1].value) if factors else (None, None)
    used = [*factors, *_money(others)]
    leading = others[0] if others and others[0].number and others[0].number.start <= 1 else None
    if not factors and leading and not leading.is_money and 0 < leading.value < 100:
        quantity = leading.value
        used.append(leading)
    amount = -abs(price.value) if price.named_in_row == "discount" else price.value
    text = row.text[: price.number.start if price.number else None]
    for number in filter(None, (each.number for each in used)):
        text = text[: number.start] + "\t" * (number.end - number.start) + text[number.end :]
    return LineItem(_description(text), quantity, unit_price, amount, row.span(0, len(row.text)))


def _factors(numbers: list[Candidate], amount: Decimal) -> tuple[Candidate, ...]:
    """A quantity and a unit price whose product is the amount."""
    pairs = [(a, b) for a, b in permutations(numbers, 2) if a.value > 0 and abs(a.value * b.value - amount) <= CENT]
    # A quantity is more often whole, written without cents, and first.
    return min(pairs, key=lambda pair: (pair[0].is_money, pair[0].value % 1 != 0, pair[0].value != 1), default=())


def _description(text: str) -> str | None:
    """The longest run of words that is no figure, sign or unit."""
    text = re.sub(sign_pattern(), "\t", re.sub(rf"\t ?{PERCENTAGE.pattern}", "\t", text))
    runs = [run.strip(" -*@:.") for run in text.split("\t")]
    best = max(runs, key=lambda run: sum(map(str.isalpha, run)))
    best = re.sub(r"^[xX×] | [xX×]$", "", best)
    is_unit = re.fullmatch(r"(?i)\d*(?:pcs?|ea|each|stk|kg|units?|box\w*|set|[x×@/ ])+", best)
    return best if (sum(map(str.isalpha, best)) > 2 or not best.isascii()) and not is_unit else None


def _described(items: list[LineItem], document: PrintedDocument, by_row: dict[int, list[Candidate]]) -> list[LineItem]:
    """An item may take two rows: its name in one, and its figures in the other."""
    taken = {item.excerpt.row.index for item in items}

    def free(index: int) -> PrintedRow | None:
        is_free = 0 <= index < len(document.rows) and index not in taken
        return document.rows[index] if is_free and not is_column_heading(document.rows[index].text) else None

    def name_in(row: PrintedRow | None) -> str | None:
        return _description(row.text) if row and not _money(by_row[row.index]) else None

    nameless = [item.excerpt.row.index for item in items if not item.description]
    step = -1 if all(name_in(free(index - 1)) for index in nameless[:1]) else 1
    described = []
    for item in items:
        index = item.excerpt.row.index
        other = free(index + step)
        if not item.description and other and name_in(other):
            item = replace(item, description=name_in(other), excerpt=_with_row(item.excerpt, other))
            taken.add(other.index)
        for other in filter(None, (free(index + 1), free(index - 1)) if item.unit_price is None else ()):
            factors = _factors(by_row[other.index], item.amount)
            if factors:
                item = replace(item, quantity=factors[0].value, unit_price=factors[1].value)
        described.append(item)
    return described


def _with_row(excerpt: Excerpt, row: PrintedRow) -> Excerpt:
    return Excerpt.joined(sorted([excerpt, row.span(0, len(row.text))], key=lambda each: each.row.index))


def _adding_up(items: list[LineItem], sums: Sequence[Decimal]) -> list[LineItem] | None:
    """All the items, a run of them, or all but a few, if those make one of the sums."""
    if not items:
        return None
    whole = sum(item.amount for item in items)
    if whole in sums:
        return items
    if len(items) > _MAX_LINES_SEARCHED:
        return None
    for end in range(len(items) - 1, 0, -1):  # what follows the last item may be a total without a label
        part = sum(item.amount for item in items[:end])
        if part in sums and (end > 1 or items[1].amount == part):
            return items[:end]
    for count in range(1, min(_MAX_LEFT_OUT, len(items) - 1) + 1):
        for left_out in combinations(range(len(items)), count):
            if whole - sum(items[at].amount for at in left_out) in sums:
                return [item for at, item in enumerate(items) if at not in left_out]
    return None
