"""Small pictures to try things on. README.md in this folder has their credits."""

from pathlib import Path

SAMPLES = Path(__file__).resolve().parent
