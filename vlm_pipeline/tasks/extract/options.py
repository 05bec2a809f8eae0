"""The options of extraction."""

from dataclasses import dataclass
from typing import Any, Literal

from vlm_pipeline.errors import InputError
from vlm_pipeline.options.fields import Options, option
from vlm_pipeline.options.schema import parse_schema


@dataclass(frozen=True, kw_only=True)
class ExtractOptions(Options):
    schema: Any = option(
        None, 'receipt, invoice, a JSON Schema file, or fields such as "shop, date date, tax float?".', metavar="SCHEMA"
    )
    prompt: str | None = option(None, "What to tell the model before each field's question.")
    date_order: Literal["day-first", "month-first"] | None = option(
        None, "How to read 01/02/2024. Default: as the document's country does."
    )
    pages: str | None = option(None, "Pages of each PDF or multi-page TIFF, such as 1-3,5. Default: all.", also=int)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schema is None:
            raise InputError('Say what to extract with [[schema]]: receipt, invoice, or fields such as "name, date".')
        self._store("schema", parse_schema(self.schema))
