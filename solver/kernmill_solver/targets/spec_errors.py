"""Errors that name the field of the job spec that caused them."""

from collections.abc import Iterator
from contextlib import contextmanager

from kernmill_solver.common.errors import InputError


def make_spec_error(field: str, message: str) -> InputError:
    """Return an `invalid_spec` error for `field`, a path such as `kernels[0].gamma`."""
    return InputError(f"{field}: {message}", "invalid_spec", field)


@contextmanager
def wrap_input_errors(field: str) -> Iterator[None]:
    """Re-raise an `InputError` that has no field as an `invalid_spec` error for `field`."""
    try:
        yield
    except InputError as error:
        if error.field is not None:
            raise
        raise make_spec_error(field, str(error)) from None
