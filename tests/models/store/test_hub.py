"""First downloads, by the real hub client at its default settings."""

import signal
from functools import partial
from threading import Event

import pytest

from tests.loopback_hub import serving_hub
from tests.new_user import run_as_new_user, start_as_new_user
from tests.tiny_checkpoint import write_checkpoint

REPO, WEIGHTS = "owner/tiny", "model.safetensors"


@pytest.fixture
def hub(tmp_path):
    with serving_hub() as hub:
        hub.publish(REPO, write_checkpoint(tmp_path / "published"))
        yield hub


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def pull(hub, home):
    return partial(run_as_new_user, hub, home, "pull", REPO)


def test_a_checkpoint_behind_xet_is_fetched_once_though_the_connection_breaks(hub, pull):
    hub.cuts = 1
    done = pull()
    assert done.returncode == 0, done.stderr
    assert "damaged" not in done.stderr
    assert (hub.transfers, hub.cuts) == ([WEIGHTS], 0)
    assert hub.requests.count(f"/api/models/{REPO}/revision/main") == 3  # The client itself asks twice.


def test_a_mirror_that_still_describes_a_commit_that_it_has_dropped_gives_the_model(hub, pull):
    hub.outdated_commit = "b" * 40
    hub.refusals = {hub.outdated_commit: 404}
    done = pull()
    assert done.returncode == 0, done.stderr


def test_weights_that_arrive_damaged_are_refused_until_they_arrive_whole(hub, pull, home):
    hub.in_transit = lambda name, data: data[:-1] + bytes([data[-1] ^ 1]) if name == WEIGHTS else data
    done = pull()
    assert done.returncode == 1
    assert f"{WEIGHTS} arrives damaged" in done.stderr
    assert not list(home.rglob("decoder.gguf"))
    hub.in_transit = lambda name, data: data
    assert pull().returncode == 0


@pytest.mark.posix
def test_ctrl_c_does_not_wait_for_the_download_and_the_next_command_finishes_it(hub, pull, home):
    is_sending, may_finish = Event(), Event()

    def stall(name, data):
        if name == WEIGHTS:
            is_sending.set()
            may_finish.wait()
        return data

    hub.in_transit = stall
    with start_as_new_user(hub, home, "pull", REPO) as process:
        try:
            assert is_sending.wait(120)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            may_finish.set()
    assert pull().returncode == 0


def test_without_the_hub_a_download_is_still_checked_and_used(hub, pull, home):
    assert pull().returncode == 0
    hub.refusals = {"/": 503}
    assert run_as_new_user(hub, home, "pull", REPO, "--quant", "f16").returncode == 0
    (weights,) = home.rglob(WEIGHTS)
    weights.chmod(0o644)
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    next(home.rglob("q8_0/decoder.gguf")).write_bytes(b"")
    hub.refusals = {"/": 404}
    done = pull()
    assert done.returncode != 0
    assert f"{WEIGHTS} is damaged" in done.stderr


@pytest.mark.parametrize(
    ("refusals", "cause"), [({"/api/": 429}, "busy or down (HTTP 429)"), ({"/reconstructions/": 403}, "DISABLE_XET=1")]
)
def test_a_refusal_is_named_with_its_remedy(hub, pull, refusals, cause):
    hub.refusals = refusals
    done = pull()
    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1]


@pytest.mark.posix
def test_a_full_disk_is_not_blamed_on_the_network(pull):
    import resource

    done = pull(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16)))
    assert done.returncode == 1
    assert "File too large. Free some disk space, or set HF_HOME" in done.stderr
