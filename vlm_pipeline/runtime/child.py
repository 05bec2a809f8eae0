"""An object that lives in another process, so that native code cannot crash, hang or print in this one."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Event, Thread
from time import monotonic
from typing import Any, NoReturn

from vlm_pipeline.errors import VlmError

SILENCE_SECONDS = 600.0  # a slow board takes minutes to load a model or read a long prompt
CANCEL_SECONDS = 15.0  # an abort waits for the prompt to be read
EXIT_SECONDS = 5.0
CONSOLE_CHARACTERS = 300
POLL_SECONDS = 0.02
_UNBUFFERED = 2  # _IONBF

OnItem = Callable[[Any], object]


class ChildLostError(VlmError):
    """The child crashed, or hung and was killed."""


class Child:
    """Calls the methods of `factory(*arguments)`, one at a time. That object must have `close`."""

    def __init__(self, title: str, factory: Callable[..., object], *arguments: object) -> None:
        self._title = title
        self._console = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self._console,
                stderr=self._console,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        ours.setblocking(True)
        self._link = Connection(ours.detach())
        try:
            self._exchange((factory, arguments, False))
        except BaseException:
            self.close()
            raise

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def call(self, method: str, *arguments: object) -> Any:
        return self._exchange((method, arguments, False))

    def stream(self, method: str, *arguments: object, on_item: OnItem, should_stop: Callable[[], bool]) -> Any:
        """The method gets two more arguments: a function that feeds `on_item`, and an event to stop on."""
        return self._exchange((method, arguments, True), on_item, should_stop)

    def console(self) -> str:
        """What the child printed during the last call."""
        size = os.fstat(self._console.fileno()).st_size
        return os.pread(self._console.fileno(), size, 0).decode(errors="replace")

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Returns once the process is gone, and its share of the NPU's memory with it."""
        self._link.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_SECONDS)
        self.kill()
        self._console.close()

    def _exchange(
        self, request: object, on_item: OnItem | None = None, should_stop: Callable[[], bool] = lambda: False
    ) -> Any:
        self._console.seek(0)  # the child shares this offset
        self._console.truncate()
        try:
            self._link.send(request)
            kind, value = self._await_reply(on_item, should_stop)
        except (EOFError, ConnectionError):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(EXIT_SECONDS)
            self._give_up(f"crashed ({describe_exit(self._process.returncode)})")
        except BaseException:
            self.kill()  # its reply would otherwise answer the next call
            raise
        finally:
            if os.environ.get("RKLLM_LOG_LEVEL"):
                print(self.console(), end="", file=sys.stderr)
        if kind == "error":
            if isinstance(value, VlmError):
                value.args = (f"{value.template}{self._last_words()}",)
            raise value
        return value

    def _await_reply(self, on_item: OnItem | None, should_stop: Callable[[], bool]) -> tuple[str, Any]:
        deadline, cancelled = monotonic() + SILENCE_SECONDS, False
        while True:
            if not cancelled and should_stop():
                self._link.send(None)
                deadline, cancelled = monotonic() + CANCEL_SECONDS, True
            if self._link.poll(POLL_SECONDS):
                kind, value = self._link.recv()
                if kind != "item":
                    return kind, value
                if on_item and not cancelled:
                    on_item(value)
                    deadline = monotonic() + SILENCE_SECONDS
            if monotonic() > deadline:
                self._give_up("stopped responding and was ended")

    def _give_up(self, what: str) -> NoReturn:
        self.kill()
        raise ChildLostError(
            f"{self._title} {what}. It starts afresh for the next request; if this repeats, "
            f"check that the files belong together and run `vlm doctor`.{self._last_words()}"
        ) from None

    def _last_words(self) -> str:
        printed = " ".join(self.console().split())[-CONSOLE_CHARACTERS:]
        return f" It printed: {printed}" if printed else ""


def describe_exit(status: int | None) -> str:
    if status is not None and status < 0:
        return signal.strsignal(-status) or f"signal {-status}"
    return f"exit status {status}"


def _listen(link: Connection, requests: SimpleQueue[Any]) -> None:
    cancel = Event()
    with suppress(EOFError, OSError):
        while True:
            if (request := link.recv()) is None:
                cancel.set()
            else:
                cancel = Event()
                requests.put((*request, cancel))
    # The parent has gone. The alarm ends this process even if native code never returns.
    signal.alarm(round(EXIT_SECONDS))
    cancel.set()
    requests.put(None)


def _serve(link: Connection) -> None:
    requests: SimpleQueue[Any] = SimpleQueue()
    Thread(target=_listen, args=(link, requests), daemon=True).start()
    target: Any = None
    reply: tuple[str, object]
    while (request := requests.get()) is not None:
        method, arguments, streams, cancel = request
        if streams:
            arguments = (*arguments, lambda item: link.send(("item", item)), cancel)
        try:
            if target is None:
                target, reply = method(*arguments), ("done", None)
            else:
                reply = ("done", getattr(target, method)(*arguments))
        except VlmError as error:
            reply = ("error", error)
        with suppress(ConnectionError):
            link.send(reply)
    if target is not None:
        target.close()


def _unbuffer_c_stdout() -> None:
    """Native code explains its failures there, and a crash would lose the buffer."""
    libc = ctypes.CDLL(None)
    with suppress(ValueError):
        libc.setvbuf(ctypes.c_void_p.in_dll(libc, "stdout"), None, _UNBUFFERED, ctypes.c_size_t(0))


def _allow_many_files() -> None:
    """The NPU's buffers are file descriptors, and a large model has many."""
    import resource  # not on Windows, where this module must still import

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


if __name__ == "__main__":
    _allow_many_files()
    _unbuffer_c_stdout()
    _serve(Connection(int(sys.argv[1])))
