"""A process with its own copy of the model for each GPU."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from threading import Thread

from vlm_pipeline.errors import VlmError
from vlm_pipeline.pool import Models
from vlm_pipeline.runs.executors.local import LocalExecutor
from vlm_pipeline.runs.items import Numbered, Outcome
from vlm_pipeline.tasks.base import Task

_MORE, _DONE = "more", "done"


def run_replicas(
    load: Callable[[], Models], gpus: Sequence[str], task: Task, items: Iterable[Numbered]
) -> Generator[Outcome, None, None]:
    """Each replica asks for an item whenever it has room for one."""
    context, pending = multiprocessing.get_context("spawn"), iter(items)
    replicas = {}
    try:
        for gpu in gpus:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, gpu, load, task))
            process.start()
            theirs.close()
            replicas[ours] = process
        busy = dict(zip(replicas, gpus, strict=True))
        while busy:
            ready = wait(list(busy))
            for connection in [each for each in busy if each in ready]:
                message = _receive(connection, busy[connection])
                if isinstance(message, Outcome):
                    yield message
                elif message == _MORE:
                    item = next(pending, None)
                    with suppress(BrokenPipeError):  # its death shows at the next read
                        connection.send(item)
                else:
                    del busy[connection]
    finally:
        for connection, process in replicas.items():
            process.kill()
            process.join()
            connection.close()


def _receive(connection: Connection, gpu: str) -> Outcome | str:
    try:
        message: Outcome | str | VlmError = connection.recv()
    except (EOFError, OSError):
        raise VlmError(f"The replica on GPU {gpu} died. Run the same command again to resume.") from None
    if isinstance(message, VlmError):
        raise message
    return message


def _serve(connection: Connection, gpu: str, load: Callable[[], Models], task: Task) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent acts on it
    Thread(target=_exit_with_parent, daemon=True).start()

    def ask_for_item() -> Numbered | None:
        connection.send(_MORE)
        item: Numbered | None = connection.recv()
        return item

    try:
        with load() as models:
            for outcome in LocalExecutor(models).run(task, iter(ask_for_item, None)):
                connection.send(outcome)
        connection.send(_DONE)
    except VlmError as error:
        connection.send(error)


def _exit_with_parent() -> None:
    """Or a killed run would leave its GPUs occupied."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
