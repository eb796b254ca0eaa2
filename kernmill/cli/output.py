"""Tables, JSON and progress bars. Results go to stdout; progress and messages go to stderr."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

ProgressUpdater = Callable[[str, float, float | None], None]
"""Called with the current stage, the completed fraction, and the seconds left if known."""

_MAX_LIST_ITEMS = 8


def format_value(value: Any) -> str:
    """Format `value` on one line, escaping terminal control characters."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"
    if isinstance(value, dict):
        return ", ".join(
            f"{format_value(name)}={format_value(item)}" for name, item in value.items()
        )
    if isinstance(value, list):
        omitted_count = len(value) - _MAX_LIST_ITEMS
        suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        return ", ".join(map(format_value, value[:_MAX_LIST_ITEMS])) + suffix
    text = str(value)
    if text.isprintable():
        return text
    return "".join(
        character if character.isprintable() else repr(character)[1:-1] for character in text
    )


def format_remaining_time(seconds: float | None) -> str:
    """Format an estimate in the largest unit that it has two of. None gives an empty string."""
    if seconds is None:
        return ""
    if seconds < 120:
        return f"about {max(seconds, 1):.0f} s left"
    amount = f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
    return f"about {amount} left"


def print_json(document: Any, indent: bool = True, output_path: Path | None = None) -> None:
    """Write ASCII-only JSON, which is encoding-independent and has no terminal control codes."""
    text = orjson.dumps(document, option=orjson.OPT_INDENT_2 if indent else 0).decode()
    if not text.isascii():
        text = re.sub("[^\0-~]+", lambda match: json.dumps(match[0])[1:-1], text)
    if output_path:
        output_path.write_text(text)
    else:
        print(text)


def print_message(message: str) -> None:
    print(format_value(message), file=sys.stderr, flush=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_message(f"Warning: {warning}")


def print_table(headings: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> None:
    """Print aligned columns. Cells are never wrapped, so that ids can be copied."""
    lines = [
        [format_value(value) for value in row] for row in ([headings, *rows] if headings else rows)
    ]
    widths = [max(map(_measure_width, column)) for column in zip(*lines, strict=True)]
    padded_lines = (
        "  ".join(
            text + " " * (width - _measure_width(text))
            for text, width in zip(line, widths, strict=True)
        )
        for line in lines
    )
    print("\n".join(map(str.rstrip, padded_lines)))


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def print_document(document: dict[str, Any], as_json: bool, fields: Sequence[str]) -> None:
    """Print all of `document` as JSON, or its non-empty `fields` as a table."""
    if as_json:
        print_json(document)
    else:
        rows = [(name, _format_field(document, name)) for name in fields]
        print_table(None, [(name, text) for name, text in rows if text])


def print_list(
    items: Iterable[dict[str, Any]], as_json: bool, limit: int | None, fields: Sequence[str]
) -> None:
    """Print up to `limit` items as JSON or a table. A field can be a path like `metrics.value`."""
    items = list(islice(items, limit))
    if as_json:
        print_json(items)
    else:
        headings = [name.rpartition(".")[2] for name in fields]
        print_table(headings, ([_format_field(item, name) for name in fields] for item in items))


def _format_field(document: Any, path: str) -> str:
    for name in path.split("."):
        document = (document or {}).get(name)
    if path.endswith("_at") and document:
        return f"{document[:10]} {document[11:19]} UTC"
    return format_value(document)


def print_deleted(name: str, as_json: bool) -> None:
    print(json.dumps({"deleted": name}) if as_json else f"Deleted {format_value(name)}.")


@contextmanager
def show_progress() -> Iterator[ProgressUpdater]:
    """Show a progress bar if stderr is a terminal, and otherwise print each stage change."""
    if not sys.stderr.isatty():
        last_stage = ""

        def log_stage(stage: str, fraction: float, remaining_seconds: float | None) -> None:
            nonlocal last_stage
            if stage != last_stage:
                last_stage = stage
                parts = [f"{fraction:4.0%} {stage}", format_remaining_time(remaining_seconds)]
                print_message(", ".join(filter(None, parts)))

        yield log_stage
        return
    from rich import progress  # Slow to import.
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[remaining]}"),
    )
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=1, remaining="")
        yield lambda stage, fraction, remaining_seconds: bar.update(
            task,
            description=format_value(stage),
            completed=fraction,
            remaining=format_remaining_time(remaining_seconds),
        )
