"""A real answer from the kernels, for `make test-arm`. Run as a program, it prepares the model on the host."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest

import vlm_pipeline as vp
from tests.kernels.processor import USABLE_KERNELS
from vlm_pipeline.kernels.library import Kernels, own_kernels
from vlm_pipeline.samples import SAMPLES

pytestmark = pytest.mark.arm


def test_smolvlm_answers_and_captions():
    assert own_kernels().name == USABLE_KERNELS[0]
    with vp.load("smolvlm-256m") as model:
        image = SAMPLES / "chelsea.png"
        answer = model.ask("What animal is this? Answer in one word.", [image], detail="low")
        (row,) = model.caption([image], detail="low")
    print(answer.text, row["caption"])
    assert answer.text == "Cat." and "cat" in row["caption"].lower()


if __name__ == "__main__":
    os.environ["VLM_HOME"] = str(Path(__file__).parents[2] / ".cache" / "vlm")
    vp.load("smolvlm-256m").close()
    with patch.object(Kernels, "saturates", False):
        vp.load("smolvlm-256m").close()
