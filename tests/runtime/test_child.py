import os
import signal
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from tests.processes import is_running
from tests.ui.server.serving import wait_until
from vlm_pipeline.errors import VlmError
from vlm_pipeline.runtime import child
from vlm_pipeline.runtime.child import Child


class Subject:
    def pid(self):
        return os.getpid()

    def complain(self, text):
        print(text)
        raise VlmError("It failed.")

    def close(self):
        time.sleep(60)


@pytest.fixture(autouse=True)
def quick_exit(monkeypatch):
    monkeypatch.setattr(child, "EXIT_SECONDS", 0.05)


@pytest.mark.linux
def test_an_error_quotes_the_end_of_what_was_printed_and_a_stuck_close_is_ended():
    with closing(Child("It", Subject)) as subject:
        pid = subject.call("pid")
        with pytest.raises(VlmError) as caught:
            subject.call("complain", "start\n" + "x" * child.CONSOLE_CHARACTERS)
        assert str(caught.value) == "It failed. It printed: " + "x" * child.CONSOLE_CHARACTERS
        with pytest.raises(VlmError, match=r"^It failed\. It printed: again$"):
            subject.call("complain", "again")
        assert subject.call("pid") == pid != os.getpid()
    assert not subject.alive


@pytest.mark.full
def test_a_child_does_not_outlive_a_killed_parent():
    code = f"from {__name__} import *; it = Child('It', Subject); print(it.call('pid'), flush=True)"
    code += "; os.kill(os.getpid(), signal.SIGKILL)"
    parent = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=Path(__file__).parents[2])
    assert parent.returncode == -signal.SIGKILL
    wait_until(lambda: not is_running(int(parent.stdout)))
