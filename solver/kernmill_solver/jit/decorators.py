"""Numba decorators. Compiled code is serial, releases the GIL, and is cached on disk.

Numba's parallel layers are not fork-safe, so parallelism comes from `common.threads`.

Numba invalidates a cached function only when its own file changes, although the machine code
includes callees and constants from other files. The cache directory is therefore named after a
hash of every source file in the package.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from importlib import resources
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core.caching import FunctionCache

CompiledFunction = Callable[..., Any]


def _hash_package_sources() -> str:
    package_directory = Path(str(resources.files(__name__.partition(".")[0])))
    digest = hashlib.sha256()
    for path in sorted(package_directory.rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _create_cache_directory() -> str:
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    relative_path = Path("kernmill", _hash_package_sources())
    directory = Path(os.environ.get("NUMBA_CACHE_DIR") or cache_home, relative_path)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        # Cached code is executed, so the fallback must not be writable by other users.
        directory = Path(tempfile.mkdtemp(prefix="kernmill-"), relative_path)
        directory.mkdir(parents=True)
    return str(directory)


CACHE_DIRECTORY = _create_cache_directory()
_WRITE_LOCK_PATH = Path(CACHE_DIRECTORY, "saving.lock")


class _SharedCache(FunctionCache):
    """A function cache that several processes may write, and that recovers from corrupt files."""

    def __init__(self, function: CompiledFunction) -> None:
        super().__init__(function)
        self._file_pattern = f"*.{function.__name__}-*.nb[ic]"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(sig, target_context)
        except Exception:
            # Numba does not fsync, so a crash can truncate a file. Reporting a cache miss
            # recompiles the function, and saving it needs a readable index.
            with suppress(OSError), FileLock(_WRITE_LOCK_PATH):
                for path in Path(self.cache_path).glob(self._file_pattern):
                    path.unlink()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        # Without the lock, two processes could give the same file number to different
        # signatures. A full disk costs only the cache entry.
        with suppress(OSError), FileLock(_WRITE_LOCK_PATH):
            super().save_overload(sig, data)


def _compile_function(function: CompiledFunction, **options: Any) -> Any:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)


def compile_cached(function: CompiledFunction) -> CompiledFunction:
    """Compile a function that Python calls, and cache it together with its callees."""
    dispatcher = _compile_function(function, _nrt=True)
    # The cache reads CACHE_DIR once. Restoring it leaves the user's own Numba code unaffected.
    config: Any = numba.config
    previous_directory, config.CACHE_DIR = config.CACHE_DIR, CACHE_DIRECTORY
    try:
        dispatcher._cache = _SharedCache(function)  # the attribute that `cache=True` sets
    finally:
        config.CACHE_DIR = previous_directory
    return dispatcher


def compile_helper(function: CompiledFunction) -> CompiledFunction:
    """Compile a function that only compiled code calls, and that allocates no array.

    Reference counting is off, since threads that share an array would contend for its counter.
    """
    return _compile_function(function, _nrt=False, no_cpython_wrapper=True)


def compile_allocating_helper(function: CompiledFunction) -> CompiledFunction:
    """Compile a function that only compiled code calls, and that may allocate arrays."""
    return _compile_function(function, _nrt=True, no_cpython_wrapper=True)


def compile_inline(function: CompiledFunction) -> CompiledFunction:
    """Like `compile_helper`, but always inlined, so that constant arguments eliminate branches."""
    return _compile_function(function, _nrt=False, no_cpython_wrapper=True, forceinline=True)
