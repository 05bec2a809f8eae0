"""Rows on stdout, in input order."""

import sys

from vlm_pipeline.runs.export.base import Output
from vlm_pipeline.storage.atomic import writing
from vlm_pipeline.tasks.base import InputOrder, Outcome, encode_row


class Stdout(Output):
    def __init__(self) -> None:
        self._order = InputOrder()

    def write(self, outcome: Outcome) -> None:
        with writing("the rows to stdout", "Free some space where it leads"):
            sys.stdout.buffer.writelines(encode_row(each.row) for each in self._order.add(outcome))
            sys.stdout.buffer.flush()
