"""The inside of a worker process: it runs the generators that its parent sends, an item at a time."""

import os
import pickle
import signal
import socket
import struct
import sys
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from importlib import import_module
from time import monotonic
from typing import Any

import numpy as np

IDLE_SECONDS = 60.0  # after which a worker ends, and gives back its memory
_PROGRESS_SECONDS = 0.1
_SIZES = struct.Struct("<QQ")

_parent: socket.socket | None = None  # set in a worker alone
_last_progress = 0.0


def send(link: socket.socket, message: object) -> None:
    """Arrays follow the pickle as they lie in memory, which saves a copy on each side."""
    buffers: list[pickle.PickleBuffer] = []
    body = pickle.dumps(message, 5, buffer_callback=buffers.append)
    arrays = [each.raw() for each in buffers]
    link.sendall(_SIZES.pack(len(body), len(arrays)) + struct.pack(f"<{len(arrays)}Q", *map(len, arrays)))
    link.sendall(body)
    for array in arrays:
        link.sendall(array)


def receive(link: socket.socket) -> Any:
    """Raises `EOFError` if the other side has gone."""
    length, count = _SIZES.unpack(_read(link, _SIZES.size))
    sizes = struct.unpack(f"<{count}Q", _read(link, 8 * count))
    body = _read(link, length)
    return pickle.loads(body, buffers=[_read(link, size) for size in sizes])


def has_message(link: socket.socket, seconds: float) -> bool:
    """Wait for a message, or for the link's end."""
    link.settimeout(seconds)
    try:
        link.recv(1, socket.MSG_PEEK)
    except TimeoutError:
        return False
    finally:
        link.settimeout(None)
    return True


def allow(reason: str, seconds: float, memory: int) -> None:
    """Raise this job's limits. For each reason the largest request counts. Does nothing outside a worker."""
    if _parent:
        send(_parent, ("allow", (reason, seconds, memory)))


def report_progress() -> None:
    """Start the time limit again, as each item does. It is cheap, and does nothing outside a worker."""
    global _last_progress
    if _parent and monotonic() - _last_progress > _PROGRESS_SECONDS:
        _last_progress = monotonic()
        send(_parent, ("progress", None))


def is_worker() -> bool:
    return _parent is not None


def serve() -> None:
    """The arguments are the socket's descriptor and the module that jobs will need."""
    global _parent
    descriptor, module = sys.argv[1:]
    _parent = link = _connect(int(descriptor))
    import_module(module)
    with suppress(EOFError, ConnectionError):
        send(link, ("ready", None))
        while has_message(link, IDLE_SECONDS):
            _run_job(link, *receive(link))
    os._exit(0)


def _read(link: socket.socket, size: int) -> memoryview:
    whole = rest = np.empty(size, np.uint8).data
    while rest:
        # One call for all of it, because each return to Python waits its turn behind the other threads.
        count = link.recv_into(rest[: 1 << 30], 0, socket.MSG_WAITALL)
        if count == 0:
            raise EOFError
        rest = rest[count:]
    return whole


def _run_job(link: socket.socket, folder: str, job: bytes) -> None:
    try:
        with suppress(OSError):
            os.chdir(folder)
        function: Callable[..., Generator[object, None, None]]
        function, arguments = pickle.loads(job)
        with closing(function(*arguments)) as items:
            for item in items:
                send(link, ("item", item))
                del item
                if not receive(link):
                    break
        outcome: tuple[str, object] = ("end", None)
    except Exception as error:
        outcome = ("error", _picklable(error))
    os.chdir(os.sep)  # or the folder could not be removed or unmounted
    send(link, outcome)


def _picklable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error


def _connect(descriptor: int) -> socket.socket:
    import ctypes

    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(0x0003)  # a crash opens no dialogue
        return socket.fromshare(sys.stdin.buffer.read())
    import fcntl
    import resource

    # Nothing is ever written to stdin, so it signals only when the parent has gone. The handler is C's own `_exit`,
    # because Python code cannot run while a native call holds the interpreter.
    libc = ctypes.CDLL(None)
    libc.signal(signal.SIGIO, libc._exit)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
    with suppress(OSError):
        fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # When memory runs out, Linux should end this process rather than any other.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:  # noqa: PTH123
        score.write("1000")
    link = socket.socket(fileno=descriptor)
    link.setblocking(True)
    return link
