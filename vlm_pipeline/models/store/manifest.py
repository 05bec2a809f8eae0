"""The record beside a converted model's files."""

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from vlm_pipeline.errors import ModelError
from vlm_pipeline.storage.formats import read_record

FORMAT_VERSION = 1
MANIFEST, DECODER, MMPROJ = "manifest.json", "decoder.gguf", "mmproj.gguf"


class DamagedModelError(ModelError):
    """Converting the model again will mend it."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    source: str  # a hub id, or the absolute path of a folder
    revision: str  # the hub's commit, or a digest of the folder's file sizes and times
    quant: str
    files: dict[str, int]  # sizes in bytes

    def write(self, folder: Path) -> None:
        record = {"format_version": FORMAT_VERSION, **asdict(self)}
        (folder / MANIFEST).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def parse(cls, folder: Path) -> "Manifest":
        record = read_record(folder / MANIFEST, FORMAT_VERSION, ModelError) or {}
        try:
            named = {key: str(record[key]) for key in ("source", "revision", "quant")}
            if record["files"].keys() not in ({DECODER}, {DECODER, MMPROJ}):
                raise KeyError("files")
        except (KeyError, AttributeError) as error:
            raise DamagedModelError(
                f"{folder / MANIFEST} is damaged or missing. Run `vlm pull` with the model's name and --quant again."
            ) from error
        return cls(**named, files=record["files"])

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Also checks that the files are all there, at their full size."""
        manifest = cls.parse(folder)
        if name := manifest.wrong_size(folder):
            raise DamagedModelError(
                f"{folder / name} is missing or has the wrong size. Run `vlm pull {manifest.pull_arguments()}`."
            )
        return manifest

    def wrong_size(self, folder: Path) -> str | None:
        sizes = {name: (folder / name).stat().st_size for name in self.files if (folder / name).is_file()}
        return next((name for name, size in self.files.items() if sizes.get(name, -1) != size), None)

    def pull_arguments(self) -> str:
        is_tagged = self.source.endswith(f":{self.quant}")
        return shlex.join([self.source] if is_tagged else [self.source, "--quant", self.quant])
