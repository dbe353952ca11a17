import threading

from ccformer.store.backends.fair_lock import FairLock
from support.server import wait_until


def test_waiters_acquire_in_order_and_before_the_thread_that_just_released():
    lock, order = FairLock(), []

    def record_acquisition(name):
        with lock:
            order.append(name)

    lock.acquire()
    for index in range(4):
        threading.Thread(target=record_acquisition, args=[index], daemon=True).start()
        wait_until(lambda index=index: len(lock._tickets) == index + 2)
    lock.release()
    record_acquisition("again")
    assert order == [0, 1, 2, 3, "again"]


def test_a_waiter_that_times_out_leaves_the_queue():
    lock = FairLock()
    with lock:
        assert not lock.acquire(timeout=0.001)
    assert lock.acquire(timeout=0)
