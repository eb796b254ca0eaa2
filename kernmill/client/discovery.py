"""Discovery of a server that the same user runs on the same machine.

While it runs, `kernmill serve` keeps its URL and admin key in a record file with mode 0600.
"""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple


class LocalServer(NamedTuple):
    """The URL and admin key of a local server. The field names are the record file's JSON keys."""

    url: str
    key: str


def _get_record_directory() -> Path:
    state_directory = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state_directory) / "kernmill" / "servers"


@contextmanager
def register_server(server: LocalServer) -> Iterator[None]:
    """Make `server` discoverable by `find_server` until the context exits."""
    record_path = _get_record_directory() / f"{os.getpid()}.json"
    with suppress(OSError):  # The home directory may be read-only, as in a container.
        record_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record_path.touch(mode=0o600)
        record_path.write_text(json.dumps(server._asdict()))
    try:
        yield
    finally:
        with suppress(OSError):
            record_path.unlink()


def find_server(url: str | None = None) -> LocalServer | None:
    """Return the running local server at `url`, or the most recently started one if `url` is None.

    Matching on `url` prevents a local admin key from being sent to any other address.
    """
    expected_url = url and url.rstrip("/").replace("//localhost:", "//127.0.0.1:")
    matches = []
    for record_path in _get_record_directory().glob("*.json"):
        try:
            os.kill(int(record_path.stem), 0)  # Raises for the stale record of a killed server.
            server = LocalServer(**json.loads(record_path.read_text()))
            start_time = record_path.stat().st_mtime
        except (OSError, ValueError):
            continue
        if expected_url in (None, server.url):
            matches.append((start_time, server))
    return max(matches)[1] if matches else None
