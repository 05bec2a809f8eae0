import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Thread

from vlm_pipeline.runtime.fair_lock import FairLock


def test_a_busy_holder_cannot_jump_the_queue():
    turns, order = FairLock(), []

    def wait():
        with turns:
            order.append("waiter")

    waiter = Thread(target=wait)
    with turns:
        waiter.start()
        while len(turns._queue) < 2:
            time.sleep(0.001)
    with turns:
        order.append("holder")
    waiter.join()
    assert order == ["waiter", "holder"]


def test_a_cancelled_wait_leaves_the_queue_while_the_lock_is_still_held():
    turns, cancel = FairLock(), Event()

    def wait():
        with turns.unless(cancel):
            return turns.is_held_here()

    with ThreadPoolExecutor() as pool:
        with turns:
            waiting = pool.submit(wait)
            cancel.set()
            assert waiting.result(60) is False
        cancel.clear()
        assert pool.submit(wait).result(60) is True
