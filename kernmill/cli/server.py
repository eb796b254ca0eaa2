"""The commands that run the service. They import it lazily, so that their `--help` is fast."""

import os
import shlex
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kernmill.cli import dashboard, output
from kernmill.cli.connection import EXIT_FAILED
from kernmill.cli.options import (
    JsonOption,
)
from kernmill.client.discovery import LocalServer, register_server

if TYPE_CHECKING:
    from sqlalchemy import Engine

    from kernmill_app.core.settings import Settings

DataDirOption = Annotated[
    Path | None,
    typer.Option(
        help="Directory of the SQLite database and the admin key.", show_default="kernmill-data"
    ),
]


def run_server(
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 selects a free port.")] = 8000,
    data_dir: DataDirOption = None,
    workers: Annotated[int, typer.Option(min=0, help="Local workers; 0 for none.")] = 1,
    api_processes: Annotated[
        int | None, typer.Option(min=1, help="Number of API processes.", show_default="1")
    ] = None,
    demo: Annotated[bool, typer.Option("--demo", help="Train an example model.")] = False,
) -> None:
    """Migrate the database, then run the API and local workers."""
    with _handle_setup_errors():
        listener = _open_listener(host, port)
        settings = _prepare_database(data_dir=data_dir, api_processes=api_processes)

        from kernmill_app.store.repositories.keys import resolve_admin_key

        server = LocalServer(_get_local_url(listener), resolve_admin_key(settings))

    _configure_shared_metrics(settings.api_processes)

    from kernmill_solver.common.threads import count_available_cpus
    from kernmill_worker.main import run_worker
    from kernmill_worker.processes import run_supervised

    key_file = shlex.quote(str(settings.data_dir.resolve() / "admin.key"))
    key_expression = "$KERNMILL_ADMIN_KEY" if settings.admin_key else f"$(cat {key_file})"
    threads_per_worker = max(1, (settings.threads or count_available_cpus()) // max(1, workers))
    # uvicorn re-raises the signal after draining. SystemExit then stops the child processes.
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda *_: sys.exit(0))
    with (
        register_server(server),
        run_supervised(
            workers, run_worker, settings.model_copy(update={"threads": threads_per_worker})
        ),
    ):
        print(f"Kernmill is at {server.url}, and its routes are described at {server.url}/docs")
        print(f"The admin key is {key_expression}")
        print(_create_dashboard_message(settings, server.url, demo), flush=True)

        # Imported after the workers start, so that their imports run in parallel with this one.
        from kernmill_app.main import run_api_process as run_api

        if demo:
            from kernmill.cli.demo import run_demo

            threading.Thread(target=run_demo, args=(server, key_expression), daemon=True).start()
        with run_supervised(settings.api_processes - 1, run_api, settings, listener, False):
            run_api(settings, listener)


def start_worker(data_dir: DataDirOption = None) -> None:
    """Run one worker, on any machine that reaches the database and Redis."""
    with _handle_setup_errors():
        settings = _prepare_database(data_dir=data_dir)

    from kernmill_worker.main import run_worker

    run_worker(settings)


def migrate_database(data_dir: DataDirOption = None, as_json: JsonOption = False) -> None:
    """Migrate the database to the current schema."""
    with _handle_setup_errors():
        _prepare_database(data_dir=data_dir)
    print('{"migrated": true}' if as_json else "The database is up to date.")


def create_backup(
    file: Annotated[Path, typer.Argument(dir_okay=False, help="The output file.")],
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Copy the database, SQLite or Postgres, to one file. The server may keep running."""
    from kernmill_app.store.backups import snapshots

    with _handle_setup_errors(), _open_engine(_load_settings(data_dir=data_dir)) as engine:
        row_counts = snapshots.create_backup(engine, file)
    output.print_document(row_counts, as_json, list(row_counts))


def restore_backup(
    file: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A backup.")],
    data_dir: DataDirOption = None,
    as_json: JsonOption = False,
) -> None:
    """Restore a backup of either SQLite or Postgres into a new database of either kind."""
    from kernmill_app.store.backups import snapshots

    with _handle_setup_errors(), _open_engine(_load_settings(data_dir=data_dir)) as engine:
        row_counts = snapshots.restore_backup(engine, file)
    output.print_document(row_counts, as_json, list(row_counts))


def _load_settings(**overrides: Any) -> "Settings":
    """Load the settings, overridden by each value of `overrides` that is not None."""
    from kernmill_app.core.settings import Settings

    return Settings(**{name: value for name, value in overrides.items() if value is not None})


@contextmanager
def _open_engine(settings: "Settings") -> Iterator["Engine"]:
    from kernmill_app.store.db.engine import open_database

    engine = open_database(settings)
    try:
        yield engine
    finally:
        engine.dispose()


def _prepare_database(**overrides: Any) -> "Settings":
    """Load the settings, migrate their database, and return the settings."""
    from kernmill_app.store.db import migration

    settings = _load_settings(**overrides)
    with _open_engine(settings) as engine:
        migration.migrate_database(engine)
    return settings


def _create_dashboard_message(settings: "Settings", url: str, demo: bool) -> str:
    """Return the start-up message. Only a terminal or a demo gets a sign-in code, not a log."""
    if not (demo or sys.stdout.isatty()):
        return f"The dashboard is at {url}/, and `kernmill dashboard` prints a link that signs in"

    from kernmill_app.store.repositories import sign_in

    with _open_engine(settings) as engine:
        code = sign_in.create_code(engine, dashboard.DEFAULT_KEY_NAME, "admin")
    return dashboard.format_sign_in_message(url, code)


def _configure_shared_metrics(process_count: int) -> None:
    """Select prometheus_client's multiprocess mode. Call this before that module is imported."""
    from kernmill_app.core.temporary_directories import create_process_directory

    os.environ.pop("PROMETHEUS_MULTIPROC_DIR", None)
    if process_count > 1:
        # Prefer tmpfs: writing to a memory-mapped file on a full disk raises SIGBUS.
        parent = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = create_process_directory(parent)


def _open_listener(host: str, port: int) -> socket.socket:
    from kernmill_app.core.errors import SetupError

    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None


def _get_local_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _handle_setup_errors() -> Iterator[None]:
    from pydantic import ValidationError
    from sqlalchemy.exc import DBAPIError

    from kernmill_app.core.errors import SetupError

    try:
        yield
        return
    except ValidationError as error:
        first_error = error.errors()[0]
        message = f"KERNMILL_{str(first_error['loc'][0]).upper()}: {first_error['msg']}"
    except DBAPIError as error:
        message = f"Cannot use the database: {error.orig}"
    except (SetupError, OSError) as error:
        message = str(error)
    print(f"Error: {message}", file=sys.stderr)
    raise typer.Exit(EXIT_FAILED)
