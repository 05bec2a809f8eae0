"""Rows on stdout, in input order."""

import sys
from collections.abc import Iterable

from vlm_pipeline.runs.export.base import Exporter
from vlm_pipeline.runs.items import InputOrder, Outcome
from vlm_pipeline.runs.rows import encode_row
from vlm_pipeline.storage.atomic import writing


def print_bytes(pieces: Iterable[bytes]) -> None:
    with writing("to stdout", "Free some space where it leads"):
        sys.stdout.buffer.writelines(pieces)
        sys.stdout.buffer.flush()


class Stdout(Exporter):
    def __init__(self) -> None:
        self._order = InputOrder()

    def write(self, outcome: Outcome) -> None:
        print_bytes(map(encode_row, self._order.add(outcome)))
