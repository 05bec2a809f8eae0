"""Converts and runs a random-weight model of Qwen3-VL-2B's size, and reports time and peak memory.

    python -m benchmarks.full_size [FOLDER]

Needs about 13 GB of disk in FOLDER (default: the temporary folder), and deletes what it wrote.
Exits with 1 if the conversion takes more memory than an 8 GB board can spare.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.qwen_checkpoint import QWEN3_VL_2B, write_checkpoint
from vlm_pipeline.samples import SAMPLES

MAX_CONVERSION_BYTES = 4e9


def measure(home: Path, *arguments: object) -> float:
    """Run `vlm`, print what it took, and return its peak resident bytes."""
    command = [sys.executable, "-m", "vlm_pipeline.ui.cli", *map(str, arguments)]
    started = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | {"VLM_HOME": str(home)}, stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"vlm {arguments[0]} failed")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    wall, cpu = time.perf_counter() - started, usage.ru_utime + usage.ru_stime
    print(f"vlm {arguments[0]}: peak {peak / 1e9:.2f} GB, {cpu:.0f} CPU s, {wall:.0f} s wall", flush=True)
    return peak


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        home, checkpoint = Path(scratch, "home"), write_checkpoint(Path(scratch, "checkpoint"), QWEN3_VL_2B)
        print(f"checkpoint: {(checkpoint / 'model.safetensors').stat().st_size / 1e9:.2f} GB", flush=True)
        peak = measure(home, "pull", checkpoint)
        print(f"int8 check: {json.loads(next(home.rglob('check.json')).read_bytes())}", flush=True)
        question = ("--image", SAMPLES / "chelsea.png", "--max-new-tokens", 16, "What is this?")
        measure(home, "ask", "--model", checkpoint, *question)
    if peak > MAX_CONVERSION_BYTES:
        sys.exit(f"The conversion took more than {MAX_CONVERSION_BYTES / 1e9:.0f} GB")


if __name__ == "__main__":
    main()
