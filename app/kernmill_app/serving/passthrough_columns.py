"""Passthrough columns: input columns that `keep` copies to a response, as join keys."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import pyarrow as pa

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.tables import Schema, Table
from kernmill_solver.tables.schema import PassthroughType


class _ExtendedSchema(Schema):
    """A schema with columns that the training data lacked, which requires a header."""

    def get_names_for_width(self, column_count: int, may_have_target: bool) -> list[str]:
        # An additional column could be either a new column or the target.
        message = "keep: the file has no header, so it has only the columns of the training data."
        raise InputError(message, field="keep")


@contextmanager
def use_passthrough_schema(schema: Schema, names: list[str]) -> Iterator[Schema]:
    """Yield `schema` with the columns `names` required. Non-feature columns are read verbatim.

    If the block raises because such a column is missing, the error is attributed to `keep`.
    """
    if not names:
        yield schema
        return
    new_names = [name for name in dict.fromkeys(names) if name not in schema]
    if new_names and schema.absent_is_zero:
        raise InputError(
            f"keep: LIBSVM lines have no column {quote_values(new_names)}.", field="keep"
        )
    non_feature_names = [name for name in names if name not in schema or name in schema.optional]
    input_schema = replace(
        schema,
        names=schema.names + new_names,
        column_types=schema.column_types | dict.fromkeys(non_feature_names, PassthroughType()),
        target=None if schema.target in names else schema.target,
        optional=schema.optional.difference(names),
    )
    if new_names:
        field_values = {field.name: getattr(input_schema, field.name) for field in fields(schema)}
        input_schema = _ExtendedSchema(**field_values)
    try:
        yield input_schema
    except InputError as error:
        missing_names = [name for name in non_feature_names if quote_value(name) in str(error)]
        if error.code == "missing_column" and missing_names:
            message = f"keep: the input lacks {quote_values(missing_names)}."
            raise InputError(message, error.code, "keep") from None
        raise


def extract_passthrough_columns(
    table: Table, names: list[str], reserved_names: Container[str]
) -> dict[str, Any]:
    """Return the columns `names` of `table`, with the prefix `input_` on any reserved name."""
    columns = {}
    for name in names:
        output_name = name
        while output_name in reserved_names or (output_name != name and output_name in names):
            output_name = f"input_{output_name}"
        is_number = table.schema.get_column_type(name).type == "number"
        values = table.decode_column(name) if is_number else table.get_strings(name)
        columns[output_name] = pa.array(
            values, pa.float64() if is_number else pa.string(), from_pandas=True
        )
    return columns
