"""vlm's dependencies as wheels for another system: python -m tests.platforms PLATFORM FOLDER [PACKAGE...]

pip judges markers by the system that it runs on, so those of vlm's own requirements are judged here.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# Each one's sys.platform and wheel tags. The manual promises glibc 2.31.
PLATFORMS = {
    "linux-aarch64": ("linux", ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 32))]),
    "windows-x86_64": ("win32", ["win_amd64"]),
    "macos-arm64": ("darwin", ["macosx_14_0_arm64"]),
}


def install(platform, folder, packages=(), extras=(), flags=()):
    system, tags = PLATFORMS[platform]
    listed = [*PROJECT["dependencies"], *(each for extra in extras for each in PROJECT["optional-dependencies"][extra])]
    wanted = [
        each for each in listed if not (rule := Requirement(each).marker) or rule.evaluate({"sys_platform": system})
    ]
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--no-warn-conflicts", *flags]
    command += ["--target", folder, "--python-version", "3.12", "--only-binary", ":all:"]
    command += [*(f"--platform={tag}" for tag in tags), *(each.partition(";")[0] for each in wanted), *packages]
    return subprocess.run(command, capture_output=True, text=True, check=False)


if __name__ == "__main__":
    done = install(sys.argv[1], sys.argv[2], sys.argv[3:])
    sys.exit(done.returncode and done.stderr)
