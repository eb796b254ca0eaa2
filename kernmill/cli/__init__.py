"""The `kernmill` command. Command modules are imported lazily, so that `--help` is fast."""

from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from kernmill_solver import __version__

# Maps each command name to the import path of its function or group, and its `--help` summary.
COMMANDS = {
    "train": ("train:train_model", "Upload a file, train on it, and print the result."),
    "predict": ("predict:predict_rows", "Predict for each row of a file."),
    "explain": ("explain:explain_rows", "Decompose each row's score into contributions."),
    "evaluate": ("evaluate:evaluate_model", "Score a model on new rows, and measure drift."),
    "dashboard": ("dashboard:print_sign_in_link", "Print a link that signs in to the dashboard."),
    "datasets": ("datasets:datasets", "Upload, list, inspect and delete datasets."),
    "jobs": ("jobs:jobs", "Submit, follow, cancel and delete training jobs."),
    "models": ("models:models", "List, inspect, export, import and delete models."),
    "aliases": ("aliases:aliases", "Point stable names at models, and roll them back."),
    "keys": ("keys:keys", "Create, list and revoke API keys."),
    "serve": ("server:run_server", "Run the API and local workers."),
    "worker": ("server:start_worker", "Run one worker."),
    "migrate": ("server:migrate_database", "Migrate the database to the current schema."),
    "backup": ("server:create_backup", "Copy the database to a file, while it is in use."),
    "restore": ("server:restore_backup", "Restore a backup into a new database."),
}


class _LazyGroup(TyperGroup):
    """Registers a placeholder for each command, and imports a command when it is invoked."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        for name, (_, summary) in COMMANDS.items():
            self.add_command(TyperCommand(name, short_help=summary))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name = args[0]
        if name in COMMANDS:
            import_path, _ = COMMANDS[name]
            command = resolve_name(f"{__name__}.{import_path}")
            parent = typer.Typer()
            if isinstance(command, typer.Typer):
                parent.add_typer(command, name=name)
            else:
                parent.command(name)(command)
            self.add_command(typer.main.get_group(parent).commands[name])
        return super().resolve_command(ctx, args)


# Help is plain text, because importing Rich would dominate the start-up time.
cli = typer.Typer(
    cls=_LazyGroup, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"kernmill {__version__}")
        raise typer.Exit


@cli.callback()
def _handle_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train and serve kernel machines.

    Commands use KERNMILL_URL and KERNMILL_API_KEY, or else the server on this machine.
    """


def main() -> None:
    cli()
