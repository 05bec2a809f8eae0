"""What a run remembers beside its rows."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from vlm_pipeline.batch.settings import RunSettings
from vlm_pipeline.errors import InputError
from vlm_pipeline.storage.atomic import replacing

FORMAT_VERSION = 1
STATE = "state.json"


@dataclass(kw_only=True)
class RunState:
    settings: RunSettings
    overwriting_since: int | None = None  # the file system's time in ns, while an --overwrite run is unfinished
    table_digest: str | None = None  # of the CSV or Parquet file as it was last written
    stamps: list[str] = field(default_factory=list)  # a digest of each item with its images' sizes and times

    def write(self, folder: Path) -> None:
        with replacing(folder / STATE) as file:
            file.write(json.dumps({"format_version": FORMAT_VERSION, **vars(self)}).encode() + b"\n")

    @classmethod
    def read(cls, folder: Path) -> "RunState | None":
        """None if it is missing or damaged."""
        try:
            record = json.loads((folder / STATE).read_bytes())
            if (version := record.pop("format_version")) <= FORMAT_VERSION:
                return cls(**record)
        except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
            return None
        raise InputError(
            f"{folder / STATE} has run state format version {version}, and this vlm reads up to {FORMAT_VERSION}. "
            "Upgrade vlm."
        )
