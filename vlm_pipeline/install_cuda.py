"""Swaps ONNX Runtime for its CUDA build, with CUDA's libraries: python -m vlm_pipeline.install_cuda

The two packages own the same files, so neither can be installed or removed beside the other. This program imports
neither, because Windows cannot replace a library that is loaded.
"""

import shutil
import subprocess
import sys
from importlib.util import find_spec

REQUIREMENT = "onnxruntime-gpu[cuda,cudnn]>=1.32"


def _pip(command: str, *arguments: str) -> None:
    if find_spec("pip"):
        line = [sys.executable, "-m", "pip", command, *(["--yes"] if command == "uninstall" else [])]
    elif shutil.which("uv"):
        line = ["uv", "pip", command, "--python", sys.executable]
    else:
        sys.exit("This environment has no pip. Run `python -m ensurepip`, then this command again.")
    if subprocess.run([*line, *arguments], check=False).returncode:
        sys.exit(f"pip {command} failed, for the reason above. Mend that, then run this command again.")


if __name__ == "__main__":
    _pip("install", REQUIREMENT)  # first, so that a failed download leaves the CPU's build working
    _pip("uninstall", "onnxruntime", "onnxruntime-gpu")
    _pip("install", REQUIREMENT)
    print("Installed. `vlm doctor` checks the GPU.", file=sys.stderr)
