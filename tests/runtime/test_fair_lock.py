import time
from threading import Thread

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
