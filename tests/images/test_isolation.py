"""A file that crashes or hangs its decoder costs one error, and leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest

from tests.images import hostile
from tests.images.pictures import PICTURE, encode, linear_profile
from tests.processes import is_running
from tests.ui.server.serving import wait_until
from vlm_pipeline.errors import ImageError, VlmError
from vlm_pipeline.images import isolation, reading
from vlm_pipeline.images.isolation import ReadingThreads, isolated, isolated_stream
from vlm_pipeline.images.reading import read_image, read_page
from vlm_pipeline.runtime import worker

PNG = encode(PICTURE, "PNG")


@pytest.fixture
def limit(monkeypatch):
    monkeypatch.setattr(worker, "_slowness", lambda: 1)
    return lambda **limits: monkeypatch.setattr(isolation, "LIMITS", replace(isolation.LIMITS, **limits))


def test_a_crash_costs_its_own_file_and_no_other(tmp_path):
    (tmp_path / "deep.svg").write_bytes(hostile.CRASHING_SVG)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(isolated, "other", hostile.wait_for, tmp_path / "go")
        try:
            with pytest.raises(ImageError, match=r"deep\.svg: its decoder crashed"):
                read_image(tmp_path / "deep.svg")
        finally:
            (tmp_path / "go").touch()
    assert other.result() == "read"
    assert (read_image(PNG) == PICTURE).all()


@pytest.mark.parametrize("make", [lambda: hostile.HANGING_SVG, hostile.endless_pdf, hostile.endless_jpeg])
def test_a_hang_is_ended(limit, make):
    limit(seconds=0.2)
    with pytest.raises(ImageError, match=r"had not finished after \d+ s of processor time"):
        read_page(make(), with_text=True)


def test_runaway_memory_is_ended(limit):
    limit(memory=150 << 20)
    with pytest.raises(ImageError, match="needed over 150 MB"):
        read_image(hostile.endless_pdf())


def test_waiting_uses_up_no_time_but_a_deadlock_is_ended(limit):
    isolated("a", os.getpid)
    limit(seconds=0.1)
    assert isolated("a", time.sleep, 0.4) is None
    limit(stalled_seconds=0.2)
    with pytest.raises(ImageError, match="stood still"):
        isolated("a", time.sleep, 600)


def test_progress_and_a_slow_processor_earn_time(limit, monkeypatch):
    isolated("a", hostile.work, 0, False)
    limit(seconds=0.25)
    assert isolated("a", hostile.work, 0.45, reports=True) == "done"
    monkeypatch.setattr(worker, "_slowness", lambda: 5)
    assert isolated("a", hostile.work, 0.45, reports=False) == "done"


def test_a_stream_makes_an_item_only_when_asked_and_can_be_closed(tmp_path):
    items = isolated_stream("a", hostile.numbers, tmp_path / "log")
    assert [next(items)[0], next(items)[0]] == [0, 1]
    items.close()
    assert (tmp_path / "log").read_text() == "1 closed"


def test_a_crash_midway_is_an_error_and_not_the_end():
    items = isolated_stream("clip.mp4", hostile.crash_after_one)
    assert next(items) == 1
    with pytest.raises(ImageError, match=r"clip\.mp4: its decoder crashed"):
        next(items)


def test_a_worker_is_kept_but_one_that_an_earlier_file_spoilt_is_replaced():
    first = isolated("a", hostile.own_pid)
    assert isolated("a", hostile.own_pid) == first != os.getpid()
    isolated("a", hostile.spoil)
    assert isolated("b", hostile.own_pid) != first


def test_errors_and_the_working_folder_carry_over(tmp_path, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        isolated("a", divmod, 1, 0)
    monkeypatch.chdir(tmp_path)
    assert isolated("a", Path.resolve, Path("a")) == Path("a").resolve()


def test_a_worker_that_cannot_start_is_not_blamed_on_the_file(monkeypatch):
    monkeypatch.setattr(isolation, "_idle", [])
    monkeypatch.setattr(worker, "_PROGRAM", "raise SystemExit(3)")
    with pytest.raises(VlmError, match=r"Cannot start .*exit status 3"):
        read_image(PNG)


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"icc_profile": linear_profile("RGB")}])
def test_an_ordinary_jpeg_needs_no_worker(monkeypatch, options):
    monkeypatch.delattr(reading, "isolated_stream")
    assert read_image(encode(PICTURE, "JPEG", **options)).shape == PICTURE.shape


@pytest.mark.linux
def test_a_file_that_only_this_process_can_name(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    with (tmp_path / "a.png").open("rb") as file:
        assert (read_image(f"/dev/fd/{file.fileno()}") == PICTURE).all()
        (tmp_path / "a.png").unlink()
        assert (read_image(f"/dev/fd/{file.fileno()}") == PICTURE).all()


def test_shutting_the_threads_down_ends_their_decoding(tmp_path):
    with ReadingThreads(1, "test") as threads:
        stuck = threads.submit(isolated, "a", hostile.hold_the_interpreter, tmp_path / "pid")
        wait_until((tmp_path / "pid").exists)
    assert isinstance(stuck.exception(), CancelledError)
    assert not is_running(int((tmp_path / "pid").read_text()))


@pytest.mark.posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_a_script_without_a_main_guard_can_be_stopped_and_leaves_no_process(tmp_path, name):
    (tmp_path / "script.py").write_text(
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r})\n"
        "from tests.images.hostile import hold_the_interpreter\n"
        "from vlm_pipeline.images.isolation import isolated\n"
        "print('once', flush=True)\n"
        "isolated('a', hold_the_interpreter, 'pid')\n"
    )
    with subprocess.Popen([sys.executable, "script.py"], cwd=tmp_path, stdout=subprocess.PIPE) as script:
        wait_until((tmp_path / "pid").exists)
        script.send_signal(getattr(signal, name))
        assert script.communicate()[0] == b"once\n"
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


@pytest.mark.posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_gets_workers_of_its_own():
    ours = isolated("a", hostile.own_pid)
    if (fork := os.fork()) == 0:
        try:
            os._exit(isolated("a", hostile.own_pid) == ours)
        finally:
            os._exit(2)
    assert os.waitpid(fork, 0)[1] == 0
    assert isolated("a", hostile.own_pid) == ours
