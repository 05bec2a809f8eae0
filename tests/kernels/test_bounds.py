"""The kernels stay inside the memory that they are given."""

import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the fences are made with mprotect")


@pytest.fixture
def fenced(request):
    def run(*arguments):
        command = [sys.executable, "-m", "tests.kernels.fenced", *arguments]
        return subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True, timeout=900)

    return run


def test_no_operator_strays(fenced, each_own_kernels):
    done = fenced()
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 200


def test_the_fence_catches_a_stray_access(fenced):
    assert fenced("short").returncode in (-signal.SIGSEGV, -signal.SIGBUS)
