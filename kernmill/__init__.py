"""Kernmill trains and serves kernel machines.

Names are imported on first use, so that the client and the command line start without the solver.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernmill.client import Client, JobFailed, KernmillError
    from kernmill.estimators import KernelClassifier, KernelOneClass, KernelRegressor
    from kernmill.local_model import LocalModel, load
    from kernmill_solver import __version__
    from kernmill_solver.common.errors import InputError

__all__ = [
    "Client",
    "InputError",
    "JobFailed",
    "KernelClassifier",
    "KernelOneClass",
    "KernelRegressor",
    "KernmillError",
    "LocalModel",
    "__version__",
    "load",
]

_NAMES_BY_MODULE = {
    "kernmill.client": ("Client", "JobFailed", "KernmillError"),
    "kernmill.estimators": ("KernelClassifier", "KernelOneClass", "KernelRegressor"),
    "kernmill.local_model": ("LocalModel", "load"),
    "kernmill_solver": ("__version__",),
    "kernmill_solver.common.errors": ("InputError",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'kernmill' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
