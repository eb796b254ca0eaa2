"""Settings, read from `KERNMILL_*` environment variables."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    TypeAdapter,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kernmill_solver.common.limits import MAX_JOB_LIMITS, FileLimits, JobLimits

MIB = 1 << 20
ByteCount = Annotated[int, BeforeValidator(TypeAdapter(ByteSize).validate_python), Field(gt=0)]

_ORIGIN_PATTERN = re.compile(r"\*|https?://([a-z0-9._-]+|\[[0-9a-f:]+\])(:\d+)?")
# Unreserved URL characters only, so a prefix cannot name a host or need escaping in HTML.
PATH_PREFIX_PATTERN = r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*"
_ROUTE_PREFIXES = ("/v1/", "/v2/", "/dashboard/", "/docs/")


def _parse_root_path(text: str) -> str:
    root_path = text.rstrip("/")
    if not re.fullmatch(PATH_PREFIX_PATTERN, root_path):
        raise ValueError(f"{text!r} is not a path prefix, such as /kernmill")
    if f"{root_path}/".startswith(_ROUTE_PREFIXES):
        raise ValueError(f"{text!r} overlaps Kernmill's own routes. Choose another prefix")
    return root_path


def _parse_origins(value: str | list[str]) -> list[str]:
    """Parse a comma-separated list, and normalize each origin as in an `Origin` header."""
    entries = value.replace(",", " ").split() if isinstance(value, str) else value
    origins = []
    for text in entries:
        origin = text.lower().removesuffix("/")
        if not _ORIGIN_PATTERN.fullmatch(origin):
            raise ValueError(f"{text!r} is not an origin, such as https://tools.example.com:8443")
        default_port = ":443" if origin.startswith("https") else ":80"
        origins.append(origin.removesuffix(default_port))
    return origins


def _validate_redis_url(url: str) -> str:
    with suppress(ValueError):  # The message of `urlsplit` may contain the password.
        url_parts = urlsplit(url)
        if url.startswith(("redis://", "rediss://", "unix://")) and url_parts.port != 0:
            return url
    raise ValueError("it must look like redis://HOST:PORT. Percent-encode /, ? and # in a password")


class Settings(BaseSettings):
    """The configuration of an API process or a worker.

    Each field is read from the environment variable `KERNMILL_` + its name in upper case.
    docs/operations.md and docs/limits.md describe them.
    """

    model_config = SettingsConfigDict(env_prefix="KERNMILL_", env_ignore_empty=True)

    data_dir: Path = Path("kernmill-data")
    database_url: str | None = Field(None, repr=False)
    redis_url: Annotated[str, AfterValidator(_validate_redis_url)] | None = Field(None, repr=False)
    admin_key: SecretStr | None = None
    cors_origins: Annotated[list[str], NoDecode, BeforeValidator(_parse_origins)] = []
    root_path: Annotated[str, AfterValidator(_parse_root_path)] = ""
    log_level: str = Field("info", pattern="(?i)^(debug|info|warning|error)$")
    log_format: str | None = Field(None, pattern="^(json|text)$")

    api_processes: PositiveInt = 1
    threads: PositiveInt | None = None

    client_timeout_seconds: PositiveFloat = 30
    time_limit: PositiveFloat = 3600
    lease_seconds: PositiveFloat = 20
    max_attempts: PositiveInt = 3
    share_after_seconds: PositiveFloat = 1
    workers_per_job: PositiveInt = 16
    turn_seconds: PositiveFloat = 5

    max_upload_bytes: ByteCount = FileLimits.max_bytes
    max_json_file_bytes: ByteCount = FileLimits.max_json_bytes
    max_body_bytes: ByteCount = 128 * MIB
    max_spec_bytes: ByteCount = 16 * MIB
    max_json_depth: int = Field(FileLimits.max_json_depth, ge=8, le=200)
    max_columns: PositiveInt = FileLimits.max_columns
    max_sparse_columns: int = Field(FileLimits.max_sparse_columns, gt=0, lt=2**31 - 2)
    max_cells: PositiveInt = FileLimits.max_cells
    max_classes: int = Field(JobLimits.max_classes, ge=2, le=MAX_JOB_LIMITS.max_classes)
    max_kernels: int = Field(JobLimits.max_kernels, gt=0, le=MAX_JOB_LIMITS.max_kernels)
    max_grid: int = Field(JobLimits.max_grid_size, gt=0, le=MAX_JOB_LIMITS.max_grid_size)
    max_queued_jobs: PositiveInt = 10_000
    max_job_memory_bytes: ByteCount | None = None

    model_cache_bytes: ByteCount = 1024 * MIB
    table_cache_bytes: ByteCount = 128 * MIB

    @property
    def file_limits(self) -> FileLimits:
        return FileLimits(
            max_bytes=self.max_upload_bytes,
            max_columns=self.max_columns,
            max_sparse_columns=self.max_sparse_columns,
            max_cells=self.max_cells,
            max_json_bytes=self.max_json_file_bytes,
            max_json_depth=self.max_json_depth,
        )

    @property
    def job_limits(self) -> JobLimits:
        return JobLimits(self.max_classes, self.max_kernels, self.max_grid)
