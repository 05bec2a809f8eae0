"""The record beside a converted model's files."""

import json
import shlex
from dataclasses import asdict, dataclass
from pathlib import Path

from vlm_pipeline.errors import ModelError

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
    def read(cls, folder: Path) -> "Manifest":
        """Also checks that the files are all there, at their full size."""
        remedy = "Run `vlm pull` with its name and --quant again."
        try:
            record = json.loads((folder / MANIFEST).read_bytes())
            if (version := record["format_version"]) > FORMAT_VERSION:
                raise ModelError(
                    f"{folder} has manifest format version {version}, and this vlm reads up to {FORMAT_VERSION}. "
                    "Upgrade vlm."
                )
            manifest = cls(**{key: str(record[key]) for key in ("source", "revision", "quant")}, files=record["files"])
            remedy = f"Run `vlm pull {manifest._pull_arguments()}`."
            sizes = {name: (folder / name).stat().st_size for name in (DECODER, *manifest.files)}
            cause = "" if sizes == manifest.files else "a file has the wrong size"
        except ModelError:
            raise
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = f"{type(error).__name__}: {error}"
        if cause:
            raise DamagedModelError(f"The model in {folder} is damaged ({cause}). {remedy}")
        return manifest

    def _pull_arguments(self) -> str:
        is_tagged = self.source.endswith(f":{self.quant}")
        return shlex.join([self.source] if is_tagged else [self.source, "--quant", self.quant])
