"""Encoder and decoder each use every core, so they share one first-in, first-out lock."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition, Event, get_ident

_CANCEL_CHECK_SECONDS = 0.05


class FairLock:
    """A lock served in order of arrival. A plain one would let a busy decoder starve the encoder."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._queue: deque[list[int]] = deque()

    def is_held_here(self) -> bool:
        """Or waited for, by this thread."""
        return [get_ident()] in self._queue.copy()

    @contextmanager
    def unless(self, cancel: Event) -> Iterator[None]:
        """Hold the lock, or leave its queue once `cancel` is set. The block must check `cancel` first."""
        is_held = self._acquire(cancel)
        try:
            yield
        finally:
            if is_held:
                self.__exit__()

    def _acquire(self, cancel: Event | None) -> bool:
        ticket, is_held = [get_ident()], False
        pause = _CANCEL_CHECK_SECONDS if cancel else None
        with self._changed:
            self._queue.append(ticket)
            try:
                while not is_held and not (cancel and cancel.is_set()):
                    is_held = self._changed.wait_for(lambda: self._queue[0] is ticket, pause)
            finally:
                if not is_held:
                    self._queue.remove(ticket)
                    self._changed.notify_all()
        return is_held

    def __enter__(self) -> None:
        self._acquire(None)

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()


CPU_LOCK = FairLock()
# Vulkan sessions share one queue, and CUDA allows no allocation anywhere while a graph is being recorded.
GPU_LOCK = FairLock()
