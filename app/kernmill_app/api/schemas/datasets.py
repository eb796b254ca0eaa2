"""Query parameters and response bodies of the dataset routes."""

from datetime import datetime
from typing import Any

from pydantic import BaseModel, Field, Json
from typing_extensions import TypedDict

from kernmill_app.api.schemas.common import PRINTABLE_PATTERN
from kernmill_solver.readers import ReadOptions
from kernmill_solver.readers.options import ColumnTypeName

SHA256_PATTERN = "^[0-9a-f]{64}$"


class Column(TypedDict):  # Much faster to validate than a BaseModel, and there may be 100,000.
    name: str
    type: str
    missing: int


class Dataset(BaseModel):
    id: str
    name: str
    format: str
    rows: int
    n_columns: int
    columns: list[Column] = Field(description="At most the first 100,000 columns.")
    sha256: str = Field(description="The SHA-256 of the file as it was uploaded.")
    warnings: list[str]
    created_at: datetime


class FileQuery(ReadOptions):
    """The options for reading an uploaded file, as query parameters."""

    name: str | None = Field(
        None, max_length=255, pattern=PRINTABLE_PATTERN, description="The file name."
    )
    types: Json[dict[str, ColumnTypeName]] | None = Field(  # type: ignore[assignment]
        None, description='Types by column name, as JSON: {"zip": "category"}'
    )

    def to_read_options(self) -> ReadOptions:
        values = self._get_option_values()
        return ReadOptions(**{name: value for name, value in values.items() if value is not None})

    def _get_option_values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ReadOptions.model_fields}


class UploadQuery(FileQuery):
    reusable: bool = Field(False, description="Whether /v1/datasets/reusable may return it.")


class ReuseQuery(FileQuery):
    sha256: str = Field(pattern=SHA256_PATTERN, description="The SHA-256 of the file.")
