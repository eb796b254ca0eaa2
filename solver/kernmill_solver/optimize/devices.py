"""The one place where the device of a solve is selected."""

from kernmill_solver.common.errors import InputError


def check_device(device: str) -> None:
    """Raise an `InputError` if `device` is "cuda", for which there is no backend."""
    if device == "cuda":
        raise InputError(
            '"device": "cuda" requires a GPU backend, and this version has none. '
            'Set "device" to "auto" or "cpu".',
            code="no_gpu",
            field="device",
        )
