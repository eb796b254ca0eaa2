from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_limits

from kernmill_solver.common.threads import serial_blas


def get_blas_thread_counts():
    return {library.get_num_threads() for library in serial_blas.libraries}


def test_serial_blas_applies_from_any_thread():
    def count_threads_in_context():
        with serial_blas:
            return get_blas_thread_counts()

    assert serial_blas.libraries
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as pool:
        assert pool.submit(count_threads_in_context).result() == count_threads_in_context() == {1}
        assert get_blas_thread_counts() == {2}
