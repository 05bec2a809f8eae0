"""Rows on stdout, in input order."""

import sys

from vlm_pipeline.batch.outputs.base import Output
from vlm_pipeline.batch.tasks import InputOrder, Outcome, encode_row
from vlm_pipeline.storage.atomic import writing


class Stdout(Output):
    def __init__(self) -> None:
        self._order = InputOrder()

    def write(self, outcome: Outcome) -> None:
        with writing("the rows to stdout", "Free some space where it leads"):
            sys.stdout.buffer.writelines(encode_row(each.row) for each in self._order.add(outcome))
            sys.stdout.buffer.flush()
