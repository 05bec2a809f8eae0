"""First downloads, by the real hub client at its default settings."""

import subprocess
import sys

import pytest

from tests.loopback_hub import serving_hub
from tests.tiny_checkpoint import write_checkpoint

REPO = "owner/tiny"


@pytest.fixture
def hub(tmp_path):
    with serving_hub() as hub:
        hub.publish(REPO, write_checkpoint(tmp_path / "published"))
        yield hub


@pytest.fixture
def pull(hub, tmp_path):
    def run(name=REPO):
        command = [sys.executable, "-m", "vlm_pipeline.ui.cli", "pull", name]
        # Each new store would otherwise generate the machine code.
        env = hub.environment(tmp_path / "home") | {"VLM_KERNELS": "portable"}
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=False)

    return run


def test_a_checkpoint_behind_xet_is_fetched_once(hub, pull):
    done = pull()
    assert done.returncode == 0, done.stderr
    assert "damaged" not in done.stderr
    assert hub.transfers == ["model.safetensors"]
    assert any(path.startswith("/xorbs/") for path in hub.requests)


def test_weights_that_arrive_damaged_are_refused_until_they_arrive_whole(hub, pull, tmp_path):
    hub.in_transit = lambda name, data: data[:-1] + bytes([data[-1] ^ 1]) if name == "model.safetensors" else data
    done = pull()
    assert done.returncode == 1
    assert "model.safetensors arrives damaged" in done.stderr
    assert not list((tmp_path / "home").rglob("decoder.gguf"))
    hub.in_transit = lambda name, data: data
    assert pull().returncode == 0
