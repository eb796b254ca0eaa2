"""The selection of a device."""

import pytest

from kernmill_solver.common.errors import InputError
from tests.solver.local_jobs import make_binary_blobs, make_frame


def test_cuda_job_without_a_gpu_is_an_error(jobs):
    jobs.add_dataset("main", make_frame(*make_binary_blobs()))
    with pytest.raises(InputError, match="requires a GPU") as error:
        jobs.train_model(device="cuda")
    assert (error.value.code, error.value.field) == ("no_gpu", "device")
