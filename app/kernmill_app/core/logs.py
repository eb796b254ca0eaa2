"""Structured logging: one line per event on stderr, with the ids of its request or job.

In JSON format, a job, dataset or model id in the message is also emitted as a separate field.
"""

import json
import logging
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from types import MappingProxyType
from typing import Any

from kernmill_app.core.settings import Settings

_context_fields: ContextVar[Mapping[str, Any]] = ContextVar(
    "log_fields", default=MappingProxyType({})
)

# Generated API keys and sign-in codes, and the credentials in a URL.
_SECRET_PATTERNS = (r"km\w?_[\w-]{20,}", r"(?<=://)[^/\s:@]*:[^/\s]*(?=@)")
# A shorter admin key could match ordinary words, and redacting those would reveal it.
_MIN_REDACTED_KEY_LENGTH = 8
_RESOURCE_ID_PATTERN = re.compile(r"\b(job|ds|model)_[0-9a-f]{24}\b")
_FIELD_BY_ID_PREFIX = {"job": "job", "ds": "dataset", "model": "model"}


@contextmanager
def bind_log_fields(**fields: Any) -> Iterator[None]:
    """Add `fields` to every record that this thread or task logs inside the block."""
    token = _context_fields.set({**_context_fields.get(), **fields})
    try:
        yield
    finally:
        _context_fields.reset(token)


class RedactingFormatter(logging.Formatter):
    """Formats records and redacts secrets, which a client can put in any logged value.

    Parameters
    ----------
    as_json : bool
        Whether to emit a JSON object instead of plain text.
    admin_key : str, optional
        A secret to redact in addition to generated keys, sign-in codes and URL credentials.
    """

    def __init__(self, as_json: bool, admin_key: str = "") -> None:
        super().__init__()
        self._as_json = as_json
        patterns = list(_SECRET_PATTERNS)
        if len(admin_key) >= _MIN_REDACTED_KEY_LENGTH:
            patterns.insert(0, re.escape(admin_key))
        self._secret_pattern = re.compile("|".join(patterns))

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = self._redact_secrets(record.getMessage())
        fields = {name: self._redact_secrets(item) for name, item in _context_fields.get().items()}
        traceback = ""
        if record.exc_info:
            traceback = self._redact_secrets(self.formatException(record.exc_info))

        if self._as_json:
            document: dict[str, Any] = {
                "time": timestamp,
                "level": record.levelname.lower(),
                "message": message,
            }
            for match in _RESOURCE_ID_PATTERN.finditer(message):
                document[_FIELD_BY_ID_PREFIX[match[1]]] = match[0]
            document |= fields | {"logger": record.name, "process": record.process}
            if traceback:
                document["exception"] = traceback
            return json.dumps(document)

        formatted_fields = [f"{name}={value}" for name, value in fields.items()]
        line = " ".join([timestamp, record.levelname, message, *formatted_fields])
        if not line.isprintable():  # Prevents injection of log lines and terminal escape codes.
            line = repr(line)[1:-1]
        return f"{line}\n{traceback}" if traceback else line

    def _redact_secrets(self, value: Any) -> Any:
        return self._secret_pattern.sub("[secret]", value) if isinstance(value, str) else value


def configure_logging(settings: Settings) -> None:
    """Log to stderr in `settings.log_format`, by default text on a terminal and otherwise JSON."""
    log_format = settings.log_format or ("text" if sys.stderr.isatty() else "json")
    admin_key = settings.admin_key.get_secret_value().strip() if settings.admin_key else ""
    handler = logging.StreamHandler()
    handler.setFormatter(RedactingFormatter(log_format == "json", admin_key))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    for package in ("kernmill_app", "kernmill_worker"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
