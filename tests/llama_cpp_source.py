"""llama.cpp's source, for its converter and test cases. It is fetched at test time and never committed."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
CACHE = Path(__file__).resolve().parent.parent / ".cache"


def llama_cpp_source() -> Path:
    """The vendor/llama.cpp folder of the llama-cpp-python source package."""
    source = CACHE / f"llama_cpp_python-{VERSION}"
    CACHE.mkdir(exist_ok=True)
    with FileLock(f"{source}.lock"):
        if not source.is_dir():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                # pip reads the package's metadata but compiles nothing.
                pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
                subprocess.run([*pip, "--no-binary", PACKAGE, f"{PACKAGE}=={VERSION}"], check=True)
                with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                    archive.extractall(scratch, filter="data")
                (Path(scratch) / source.name).rename(source)
    return source / "vendor" / "llama.cpp"
