"""Encoder and decoder each use every core, so they share one first-in, first-out lock."""

from collections import deque
from threading import Condition, get_ident


class FairLock:
    """A lock served in order of arrival. A plain one would let a busy decoder starve the encoder."""

    def __init__(self) -> None:
        self._changed = Condition()
        self._queue: deque[list[int]] = deque()

    def is_held_here(self) -> bool:
        """Or waited for, by this thread."""
        return [get_ident()] in self._queue.copy()

    def __enter__(self) -> None:
        ticket = [get_ident()]
        with self._changed:
            self._queue.append(ticket)
            try:
                self._changed.wait_for(lambda: self._queue[0] is ticket)
            except BaseException:
                self._queue.remove(ticket)
                self._changed.notify_all()
                raise

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._queue.popleft()
            self._changed.notify_all()


CPU_LOCK = FairLock()
# Vulkan sessions share one queue, and CUDA allows no allocation anywhere while a graph is being recorded.
GPU_LOCK = FairLock()
