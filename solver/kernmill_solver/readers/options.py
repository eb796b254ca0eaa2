"""The options with which a user overrides detection."""

import codecs
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

ColumnTypeName = Literal["number", "boolean", "date", "category", "text", "id"]
FileFormat = Literal["csv", "libsvm", "json", "jsonl", "xlsx", "parquet", "arff", "npz"]


class ReadOptions(BaseModel):
    """Overrides for what is otherwise detected from the file."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    format: FileFormat | None = Field(default=None, description="The file's format")
    encoding: str | None = Field(default=None, description="Text encoding, such as `shift_jis`")
    delimiter: str | None = Field(default=None, description="One character, `tab` or `space`")
    decimal: Literal[".", ","] | None = Field(default=None, description="The decimal separator")
    header: bool | None = Field(default=None, description="Whether the first row names the columns")
    date_order: Literal["dmy", "mdy"] | None = Field(
        default=None, description="The order of day and month in dates such as 01/02/2024"
    )
    first_index: int | None = Field(
        default=None, ge=0, le=1, description="The LIBSVM index of the first feature: 0 or 1"
    )
    sheet: str | None = Field(default=None, description="The worksheet's name")
    types: dict[str, ColumnTypeName] = Field(
        default_factory=dict, description="Types by column name"
    )

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError("is not a known text encoding") from None
        return codecs.lookup(encoding).name

    @field_validator("delimiter")
    @classmethod
    def _validate_delimiter(cls, delimiter: str | None) -> str | None:
        if delimiter is None:
            return None
        delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(delimiter, delimiter)
        if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
            raise ValueError("must be one ASCII character other than a quote, `tab` or `space`")
        return delimiter
