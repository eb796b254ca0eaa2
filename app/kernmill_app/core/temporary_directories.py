"""Temporary directories that last as long as their process, and are removed even if it is killed.

A watchdog process removes a directory as soon as its owner exits. If both are killed, as when a
container stops, the next start removes the directory, which no process then holds a lock on.
"""

import fcntl
import multiprocessing.util
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

_PREFIX = "kernmill-tmp-"
# `read` returns when the owner's end of the pipe closes, however the owner exits.
_WATCHDOG_SCRIPT = 'trap "" HUP INT TERM; read -r line; exec rm -rf -- "$0"'
# multiprocessing binds a socket 32 characters below the directory, and macOS allows 103 in all.
_MAX_SOCKET_DIRECTORY_LENGTH = 71

# Keeps the pipes open until this process exits.
_watchdogs: list[subprocess.Popen[bytes]] = []


def create_process_directory(parent: str | None = None) -> str:
    """Return a new private directory in `parent`, which defaults to TMPDIR."""
    parent = parent or tempfile.gettempdir()
    _remove_orphaned_directories(Path(parent))
    # Renamed once it is locked, so that a concurrent start cannot remove it as an orphan.
    staging_directory = Path(tempfile.mkdtemp(prefix=f".{_PREFIX}", dir=parent))
    with suppress(OSError):  # Where locks are unsupported, no directory counts as an orphan.
        fcntl.flock(os.open(staging_directory, os.O_RDONLY), fcntl.LOCK_SH)
    directory = str(
        staging_directory.rename(
            staging_directory.with_name(staging_directory.name.removeprefix("."))
        )
    )
    command = ["/bin/sh", "-c", _WATCHDOG_SCRIPT, directory]
    _watchdogs.append(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
    return directory


def redirect_temporary_files() -> None:
    """Make a new process directory the default of `tempfile`."""
    directory = create_process_directory()
    if len(directory) > _MAX_SOCKET_DIRECTORY_LENGTH:
        multiprocessing.util.get_temp_dir()  # Created now, and so directly in TMPDIR.
    tempfile.tempdir = directory


def _remove_orphaned_directories(parent: Path) -> None:
    for directory in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError), ExitStack() as stack:
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            stack.callback(os.close, descriptor)
            if os.fstat(descriptor).st_uid == os.geteuid():
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(directory)
