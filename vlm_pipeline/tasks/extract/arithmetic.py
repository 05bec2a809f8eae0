"""Sums that a document's own figures bear out, such as `total = cash - change`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from itertools import islice, product
from typing import NamedTuple

from vlm_pipeline.errors import InputError
from vlm_pipeline.tasks.extract.candidates import WEAK_LABEL, Candidate

CENT = Decimal("0.01")
_MAX_VALUES = 4  # that are tried for one part of a sum
_MAX_SUMS = 20_000  # of one equation, which bounds the time on a long statement
_PART = re.compile(r"([-+±]) *([\w.]+(?:\|[\w.]+)*)(\?)? *")


class Summand(NamedTuple):
    sign: str
    names: tuple[str, ...]  # any one of them
    is_optional: bool


class Equation(NamedTuple):
    text: str
    result: str
    summands: tuple[Summand, ...]

    @classmethod
    def parse(cls, text: object) -> "Equation":
        result, _, parts = str(text).partition("=")
        parts = f"+{parts.strip()}"
        if not result.strip() or _PART.sub("", parts):
            raise InputError(
                f'Cannot read the check {text!r} in the schema. Write it as "gross = net + tax - rebate?".'
            )
        summands = (Summand(sign, tuple(names.split("|")), bool(mark)) for sign, names, mark in _PART.findall(parts))
        return cls(str(text), result.strip(), tuple(summands))

    @property
    def names(self) -> list[str]:
        return [self.result, *(name for summand in self.summands for name in summand.names)]

    def renamed(self, names: Mapping[str, str]) -> "Equation":
        summands = (each._replace(names=tuple(names[name] for name in each.names)) for each in self.summands)
        return Equation(self.text, names[self.result], tuple(summands))

    def is_broken_by(self, values: Mapping[str, Decimal]) -> bool:
        """Whether values for all that it needs are known, and do not add up."""
        choices = []
        for summand in self.summands:
            known = [each for name in summand.names if name in values for each in _signed(summand.sign, values[name])]
            if not known and not summand.is_optional:
                return False
            choices.append(known or [Decimal(0)])
        return self.result in values and all(abs(sum(each) - values[self.result]) > CENT for each in product(*choices))


@dataclass
class Proofs:
    """What the sums say of each term's values."""

    borne_out: set[tuple[str, Decimal]] = field(default_factory=set)  # by a sum of several figures
    repeated: set[tuple[str, Decimal]] = field(default_factory=set)  # by one figure that must be equal
    added_up: set[tuple[str, Decimal]] = field(default_factory=set)  # several lines of a term, as part of such a sum
    superseded: set[tuple[str, Decimal]] = field(default_factory=set)  # a later figure is made from it
    expected: dict[str, list[tuple[str, Decimal]]] = field(default_factory=lambda: defaultdict(list))  # in vain


def prove(amounts: Sequence[Candidate], equations: Sequence[Equation]) -> Proofs:
    """Try each equation on the labelled amounts."""
    proofs = Proofs()
    by_value = defaultdict(list)
    for amount in amounts:
        by_value[abs(amount.value)].append(amount)
    for equation in equations:
        sums = list(_sums(equation, amounts))
        is_met = False
        for total, parts in sums:
            for result in by_value.get(total, ()):
                if _can_be_result(result, equation.result, parts):
                    _record(proofs, (equation.result, total), parts)
                    is_met = True
        # Only a sum with no optional part can be said to fail: any other may lack a figure that was not recognised.
        if not is_met and len(equation.summands) > 1 and not any(each.is_optional for each in equation.summands):
            firm = [
                total
                for total, parts in sums
                if all(name != equation.result and each.labels[name] > WEAK_LABEL for name, each in parts)
            ]
            proofs.expected[equation.result] += [(equation.text, total) for total in firm if total > 0]
    return proofs


def shares_of(amounts: Iterable[Candidate], rates: Sequence[Decimal]) -> set[Decimal]:
    """What each rate of each amount comes to, on top of it or within it, give or take a cent."""
    bases = {abs(amount.value) for amount in amounts if amount.is_money and amount.value}
    exact = {base * rate / whole for rate in rates if rate for whole in (100, 100 + rate) for base in bases}
    near = {round(share, 2) + step for share in exact for step in (-CENT, 0, CENT)}
    whole_units = {Decimal(round(share)) for share in exact} if all(base % 1 == 0 for base in bases) else set()
    return (near | whole_units) - {Decimal(0)}


Parts = tuple[tuple[str, Candidate], ...]


def _sums(equation: Equation, amounts: Sequence[Candidate]) -> Iterator[tuple[Decimal, Parts]]:
    choices: list[list[tuple[Decimal, Parts]]] = []
    for summand in equation.summands:
        labelled = [(name, each) for each in amounts for name in summand.names if name in each.labels]
        labelled = [(name, each) for name, each in labelled if name != equation.result or each.named_in_row == name]
        labelled.sort(key=lambda pair: -pair[1].labels[pair[0]])
        distinct: dict[tuple[str, Decimal], Parts] = {}
        for name, each in labelled:
            distinct.setdefault((name, abs(each.value)), ((name, each),))
        ways = list(distinct.values())[: _MAX_VALUES * len(summand.names)]
        # A tax or a discount may come in several lines.
        firm = tuple((name, each) for name, each in labelled if each.labels[name] > WEAK_LABEL)
        ways.extend(firm[:count] for count in (2, 3) if summand.is_optional and len(firm) >= count)
        signed = [(v, way) for way in ways for v in _signed(summand.sign, sum(abs(each.value) for _, each in way))]
        choices.append([(Decimal(0), ()), *(each for each in signed if each[0])] if summand.is_optional else signed)
    for choice in islice(product(*choices), _MAX_SUMS):
        yield sum((value for value, _ in choice), Decimal(0)), tuple(part for _, way in choice for part in way)


def _signed(sign: str, value: Decimal | int) -> list[Decimal]:
    """Documents print a deduction with or without its minus."""
    size = abs(Decimal(value))
    return {"+": [size], "-": [-size], "±": [size, -size]}[sign]


def _can_be_result(result: Candidate, name: str, parts: Parts) -> bool:
    if any(result is each for _, each in parts) or not (result.is_money or name in result.labels):
        return False
    earlier = [each for term, each in parts if term == name]
    if earlier and not _carries_on(earlier, parts, result):
        return False
    # A line that holds a part and a result is one of a table of taxes or of suggested tips, unless it holds them all.
    beside = [each.row is result.row for _, each in parts]
    if name in result.labels:
        return all(beside) or not any(beside)
    return len(parts) > 1 and not any(beside) and all(worth <= WEAK_LABEL for worth in result.labels.values())


def _carries_on(earlier: list[Candidate], parts: Parts, result: Candidate) -> bool:
    """Whether a total leads to a later one: it comes first, what changes it follows, and the result is last."""
    values = [abs(each.value) for each in (*earlier, result)]
    first = min(each.row.index for each in earlier)
    is_in_order = all(first <= each.row.index < result.row.index for _, each in parts)
    return is_in_order and len(parts) > 1 and len(set(values)) == len(values)


def _record(proofs: Proofs, result: tuple[str, Decimal], parts: Parts) -> None:
    (proofs.borne_out if len(parts) > 1 else proofs.repeated).add(result)
    for name, part in parts if len(parts) > 1 else ():
        (proofs.superseded if name == result[0] else proofs.borne_out).add((name, abs(part.value)))
        lines = [abs(each.value) for term, each in parts if term == name]
        if len(lines) > 1:
            proofs.added_up.add((name, sum(lines, Decimal(0))))
