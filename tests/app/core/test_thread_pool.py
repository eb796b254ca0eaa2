import asyncio
import threading

from kernmill_app.core.thread_pool import DaemonThreadPool


def test_sequential_calls_reuse_one_thread_and_concurrent_calls_add_threads():
    async def run_calls():
        pool = DaemonThreadPool(3, "test")
        thread_ids = {await pool.run(threading.get_ident) for _ in range(10)}
        barrier = threading.Barrier(3, timeout=30)
        arrival_indices = await asyncio.gather(*(pool.run(barrier.wait) for _ in range(3)))
        return thread_ids, arrival_indices

    thread_ids, arrival_indices = asyncio.run(run_calls())

    assert len(thread_ids) == 1
    assert sorted(arrival_indices) == [0, 1, 2]
