"""A process that runs functions for this one, within limits of processor time and memory.

`child.py` keeps a board's model alive in a process, and goes by the clock. A worker keeps nothing between jobs, so
any can be replaced. It is not started by `multiprocessing`, which would run the user's script again.
"""

import os
import pickle
import socket
import subprocess
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from random import Random
from time import thread_time
from typing import Any

from vlm_pipeline.errors import VlmError
from vlm_pipeline.runtime.worker_loop import has_message, receive, send

POLL_SECONDS = 0.05
_MOST_OF_THE_MEMORY = 0.75
_PROBE_SECONDS = 0.03  # what `_slowness` takes on a desktop's core
_PROGRAM = "from vlm_pipeline.runtime.worker_loop import serve; serve()"


@dataclass(frozen=True)
class Limits:
    seconds: float  # of a desktop's processor time for each item, so a busy or slow machine waits longer
    memory: int  # in bytes
    stalled_seconds: float  # by the clock, without any use of the processor


_START_LIMITS = Limits(seconds=60, memory=2 << 30, stalled_seconds=120)


class WorkerLostError(Exception):
    """The worker ended, or must be ended. The message says what it did."""


class WorkerCrashedError(WorkerLostError):
    """It ended by itself."""


class WorkerProcess:
    """Starts at once and imports `module` meanwhile. It ends with this process, however that ends."""

    def __init__(self, module: str) -> None:
        self.jobs = 0
        self.memory = 0  # in bytes, when last looked at
        self._is_ready = False
        self._allowances: dict[str, tuple[float, int]] = {}
        self._link, theirs = socket.socketpair()
        self._link.setblocking(True)
        try:
            with theirs:
                self._process = _spawn(theirs, module)
        except OSError as error:
            self._link.close()
            raise _cannot_start(str(error)) from error

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def start(self, job: bytes, limits: Limits, check: Callable[[], None]) -> None:
        """Begin a pickled generator function with its arguments. `check` is called during waits, and may raise."""
        self._check = check
        self._allowances.clear()
        self.jobs += 1
        if not self._is_ready:
            self._limits = _START_LIMITS
            try:
                self.reply()
            except WorkerLostError as error:
                raise _cannot_start(f"it {error}") from None
            self._is_ready = True
        self._limits = limits
        folder = os.sep
        with suppress(OSError):  # the working folder may have been removed
            folder = os.getcwd()  # noqa: PTH109
        self.tell((folder, pickle.PickleBuffer(job)))

    def tell(self, message: object) -> None:
        """After an item, True asks for the next and False closes the generator."""
        try:
            send(self._link, message)
        except OSError:
            raise self._crash() from None

    def reply(self) -> tuple[str, Any]:
        """The job's next "item", its "error" or its "end", with the value."""
        watch = _Watch(self._process.pid)
        try:
            while True:
                self._check()
                if not has_message(self._link, POLL_SECONDS):
                    self._enforce_limits(watch)
                    continue
                kind, value = receive(self._link)
                if kind == "allow":
                    reason, seconds, memory = value
                    self._allowances[reason] = max((seconds, memory), self._allowances.get(reason, (0, 0)))
                elif kind == "progress":
                    watch = _Watch(self._process.pid)
                else:
                    return kind, value
        except (EOFError, ConnectionError):
            raise self._crash() from None

    def kill(self) -> None:
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a read from a lost network disk cannot be ended
            self._process.wait(5)
        self._close_pipes()

    def disown(self) -> None:
        """In a fork: the process is the parent's, and these copies of its pipes would keep it alive."""
        self._process.returncode = 0
        self._close_pipes()

    def _close_pipes(self) -> None:
        self._link.close()
        if self._process.stdin:
            self._process.stdin.close()

    def _enforce_limits(self, watch: "_Watch") -> None:
        watch.look()
        self.memory = watch.memory
        seconds = self._limits.seconds + sum(each[0] for each in self._allowances.values())
        memory = self._limits.memory + sum(each[1] for each in self._allowances.values())
        memory = min(memory, round(_MOST_OF_THE_MEMORY * installed_memory()))
        if watch.memory > memory:
            raise WorkerLostError(f"needed over {memory >> 20} MB of memory")
        if watch.seconds > seconds and watch.seconds > seconds * _slowness():
            raise WorkerLostError(f"had not finished after {watch.seconds:.0f} s of processor time")
        if watch.stalled_seconds > self._limits.stalled_seconds:
            raise WorkerLostError(f"stood still for {self._limits.stalled_seconds:g} s")

    def _crash(self) -> WorkerCrashedError:
        from vlm_pipeline.runtime.child import describe_exit

        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        return WorkerCrashedError(f"crashed ({describe_exit(self._process.returncode)})")


class _Watch:
    """What a process has used since the first look at it. A quick job is over before that."""

    def __init__(self, pid: int) -> None:
        self.seconds = self.stalled_seconds = 0.0
        self.memory = 0
        self._pid = pid
        self._first: float | None = None

    def look(self) -> None:
        import psutil

        before = self.seconds
        with suppress(psutil.Error):  # it has just ended
            process = psutil.Process(self._pid)
            used = sum(process.cpu_times()[:2])
            self._first = used if self._first is None else self._first
            self.seconds = used - self._first
            self.memory = process.memory_info().rss
        # Looks are counted, so the time for which a laptop sleeps or a job is suspended is not.
        self.stalled_seconds = 0 if self.seconds > before else self.stalled_seconds + POLL_SECONDS


@cache
def installed_memory() -> int:
    import psutil

    return int(psutil.virtual_memory().total)


@cache
def _slowness() -> float:
    """How many times as long as a desktop this processor takes, and at least 1."""
    data = Random(0).randbytes(1 << 18).hex().encode()
    started = thread_time()
    zlib.compress(data)
    return max(1, (thread_time() - started) / _PROBE_SECONDS)


def _cannot_start(cause: str) -> VlmError:
    return VlmError(f"Cannot start {sys.executable} as a helper process: {cause}. Set VLM_DEBUG=1 to see its output.")


def _spawn(link: socket.socket, module: str) -> "subprocess.Popen[bytes]":
    path = os.pathsep.join(os.path.abspath(each) for each in sys.path)  # noqa: PTH100
    environment = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
    arguments = ["-P", "-X", f"utf8={sys.flags.utf8_mode}", "-c", _PROGRAM, str(link.fileno()), module]
    streams: dict[str, Any] = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.DEVNULL,
        "stderr": None if os.environ.get("VLM_DEBUG") else subprocess.DEVNULL,
    }
    # Ctrl-C is for the parent to handle, so the worker gets a console or a session of its own.
    if sys.platform == "win32":
        # A virtual environment's python.exe only launches the real one, which is the process to watch.
        process = subprocess.Popen(
            [getattr(sys, "_base_executable", sys.executable), *arguments],
            env=environment | {"__PYVENV_LAUNCHER__": sys.executable},
            creationflags=subprocess.CREATE_NO_WINDOW,
            **streams,
        )
        _end_with_this_process(process.pid)
        assert process.stdin
        with process.stdin:
            process.stdin.write(link.share(process.pid))
        return process
    return subprocess.Popen(
        [sys.executable, *arguments], env=environment, pass_fds=[link.fileno()], start_new_session=True, **streams
    )


if sys.platform == "win32":
    import ctypes
    from ctypes.wintypes import HANDLE

    _kernel = ctypes.WinDLL("kernel32")
    _kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = HANDLE

    @cache
    def _job() -> HANDLE:
        """Windows ends the processes of this job object when its handle closes, which is when this process ends."""
        job = HANDLE(_kernel.CreateJobObjectW(None, None))
        limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION, on 64 bits
        limits[4] = 0x2000  # LimitFlags: JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
        _kernel.SetInformationJobObject(job, 9, limits, ctypes.sizeof(limits))
        return job

    def _end_with_this_process(pid: int) -> None:
        process = HANDLE(_kernel.OpenProcess(0x0101, False, pid))  # PROCESS_SET_QUOTA and PROCESS_TERMINATE
        _kernel.AssignProcessToJobObject(_job(), process)
        _kernel.CloseHandle(process)
