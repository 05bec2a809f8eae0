import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import vlm_pipeline as vp
from tests.kernels.processor import OWN_KERNELS
from tests.ocr.weights import stored_reader_folder
from tests.tiny_gguf import open_engine
from vlm_pipeline.models.store import reader as stored_reader
from vlm_pipeline.ocr.loading import open_reader
from vlm_pipeline.samples import SAMPLES

ROOT = Path(__file__).parent.parent
# Kept between runs, so that the model is converted once. The user's own store is never touched.
HOME = ROOT / ".cache" / "vlm"
os.environ["VLM_HOME"] = str(HOME)
# A test has the text reader only through the `text_reader` fixture, whatever an earlier one left in the store.
os.environ["VLM_TEXT_READER"] = "off"
# Two test processes share the cores, and idle threads would spin against the other one's.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# Users' output is buffered, so a missing flush must show here too.
os.environ.pop("PYTHONUNBUFFERED", None)
# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
with suppress(ImportError):  # The emulated ARM Python has only pytest.
    from hypothesis import HealthCheck, settings

    # By default an example fails if the machine is slow, and each run draws others.
    settings.register_profile("steady", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow])
    settings.load_profile("steady")


def pytest_runtest_setup(item):
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("it needs Linux's /proc, or is about Rockchip's boards")
    if item.get_closest_marker("posix") and os.name != "posix":
        pytest.skip("it needs signals, pipes, a shell, or names and paths that Windows lacks")


@pytest.fixture(scope="session")
def run_vlm():
    def run(*args, input=None, env=None):
        return subprocess.run(
            [sys.executable, "-m", "vlm_pipeline.ui.cli", *map(str, args)],
            input=input or "",
            env=os.environ | {key: str(value) for key, value in (env or {}).items()},
            capture_output=True,
            encoding="utf-8",
            timeout=900,
            check=False,
        )

    return run


@pytest.fixture(scope="session")
def vlm_home(run_vlm):
    pulled = run_vlm("pull", "smolvlm-256m", "--quant", "q8_0")
    assert pulled.returncode == 0, pulled.stderr
    return Path(os.environ["VLM_HOME"])


@pytest.fixture(scope="session")
def model(vlm_home):
    with vp.load("smolvlm-256m") as loaded:
        yield loaded


@pytest.fixture(scope="session")
def samples():
    return SAMPLES


@pytest.fixture
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("VLM_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def machine_code():
    """The folders of generated kernels in the tests' own store."""
    program = "from vlm_pipeline.kernels.library import own_kernels; own_kernels()"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"VLM_HOME": str(HOME)}, check=True)
    return list(HOME.glob("cache/kernels-*"))


@pytest.fixture
def warm_home(own_home, machine_code):
    """An empty store but for its kernels, which a command would take several seconds to generate."""
    for folder in machine_code:
        shutil.copytree(folder, own_home / "cache" / folder.name)
    return own_home


@pytest.fixture(scope="session")
def loaded_text_reader():
    """The real text reader, for tests that hand it over themselves. vlm does not find it."""
    return open_reader(stored_reader_folder(), threads=1)


@pytest.fixture
def text_reader(loaded_text_reader, request, monkeypatch):
    """The real text reader. For this test vlm also finds it in the store, as do the commands that the test starts."""
    if "own_home" in request.fixturenames:
        request.getfixturevalue("own_home")
    if not stored_reader.location().is_dir():
        shutil.copytree(stored_reader_folder(), stored_reader.location())
    monkeypatch.delenv("VLM_TEXT_READER")
    return loaded_text_reader


@pytest.fixture(params=[*OWN_KERNELS, "portable"])
def each_kernels(request, monkeypatch):
    """Runs a test with each of vlm's own kernels that the machine has, and with those for ARM and GPUs."""
    monkeypatch.setenv("VLM_KERNELS", request.param)


@pytest.fixture
def load(own_home):
    """Opens engines that compile into a folder of this test's, and closes them afterwards."""
    with ExitStack() as stack:
        yield lambda path, **options: stack.enter_context(closing(open_engine(path, **options)))
