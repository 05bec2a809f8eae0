"""How much memory a process takes."""

import re
from pathlib import Path


def resident_megabytes(process="self", peak=False):
    """Linux only."""
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+)", status)[1]) * 1024 / 1e6
