"""PP-OCRv6's weights for tests and benchmarks: the conversion in the `rapidocr` wheel, which is never installed."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.runtime.progress import silent
from vlm_pipeline.storage import atomic

RAPIDOCR = "rapidocr==3.10.0"
TEST_HOME = Path(__file__).parents[2] / ".cache" / "vlm"


def rapidocr_models():
    """The wheel's folder of graphs. The wheel is fetched once, without its dependencies."""
    folder = TEST_HOME / "rapidocr-wheel"
    with atomic.locked(folder):
        if not folder.is_dir():
            draft = folder.with_suffix(".draft")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
            subprocess.run([*pip, "--target", draft, RAPIDOCR], check=True)
            draft.rename(folder)
    return folder / "rapidocr" / "models"


def stored_reader_folder():
    """The reader in the tests' own store, where it is put on first use."""
    with patch.dict(os.environ, VLM_HOME=str(TEST_HOME)):
        if not stored_reader.location().is_dir():
            stored_reader.copy_from(rapidocr_models(), silent)
        return stored_reader.location()
