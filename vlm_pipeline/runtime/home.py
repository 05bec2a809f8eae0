"""Where vlm keeps its files."""

import os
from pathlib import Path

import platformdirs

from vlm_pipeline.paths import expand_home


def vlm_home() -> Path:
    return expand_home(os.environ.get("VLM_HOME") or platformdirs.user_data_dir("vlm", appauthor=False))
