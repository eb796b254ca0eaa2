"""The column names and column types of a table."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import cached_property
from itertools import count, filterfalse, takewhile
from typing import Any

from kernmill_solver.common.errors import InputError
from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.tables.errors import InvalidFileError
from kernmill_solver.tables.names import exclude_names, normalize_name

INDEXED_FORMATS = ("libsvm", "precomputed")
"""Formats that identify columns by index and omit zeros."""
TEXT_TYPES = ("category", "text")
_STORAGE_TYPES = ("number", "boolean", "date", *TEXT_TYPES)
_DATE_ORDERS = (None, "dmy", "mdy")
# These keys are stored only where they differ from the default, and release 0.4.0 has none.
_OPTIONAL_KEYS = ("decimal", "is_duration", "date_format", "first_year", "label_type")


@dataclass(frozen=True)
class ColumnType:
    """The type of a column, and the conventions with which its training cells were parsed.

    Attributes
    ----------
    type : {"number", "boolean", "date", "category", "text"}
        The storage type.
    is_id : bool
        Whether the column identifies rows, and so is not a feature.
    unit : str
        The unit of the numbers, such as "kg" or "%".
    date_order : {"dmy", "mdy"} or None
        The order of day and month in dates such as 01/02/2024.
    keeps_na : bool
        Whether `NA` is a level, as among country codes, and not a missing value.
    na_values : tuple of str
        Additional tokens that denote a missing number or date.
    decimal : {".", ","} or None
        The decimal separator, if it is not that of the other columns.
    is_duration : bool
        Whether the numbers are durations or times of day, whose cells must state their unit.
    date_format : str
        The `strptime` format that the file declared, if any.
    first_year : int
        The first of the 100 years that a two-digit year can denote.
    label_type : {"string", "integer"} or None
        The type of class labels, for quoted integers and for a category of integers.
    """

    type: str = "number"
    is_id: bool = False
    unit: str = ""
    date_order: str | None = None
    keeps_na: bool = False
    na_values: tuple[str, ...] = ()
    decimal: str | None = None
    is_duration: bool = False
    date_format: str = ""
    first_year: int = 1969
    label_type: str | None = None

    @property
    def display_type(self) -> str:
        """The type name that the API reports: "id", or else the storage type."""
        return "id" if self.is_id else self.type

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Datasets and model files of every release use these keys."""
        return {
            "type": self.type,
            "is_id": self.is_id,
            "unit": self.unit,
            "date_order": self.date_order,
            "keeps_na": self.keeps_na,
            "markers": self.na_values,
            **{
                key: vars(self)[key]
                for key in _OPTIONAL_KEYS
                if vars(self)[key] != vars(NUMBER)[key]
            },
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "ColumnType":
        return cls(
            type=stored["type"],
            is_id=stored["is_id"],
            unit=stored["unit"],
            date_order=stored["date_order"],
            keeps_na=stored["keeps_na"],
            na_values=tuple(stored["markers"]),
            **{key: stored[key] for key in _OPTIONAL_KEYS if key in stored},
        )

    def is_valid(self) -> bool:
        """Return whether fields that were read from a file have valid types and values."""
        return (
            self.type in _STORAGE_TYPES
            and {*map(type, (self.unit, self.date_format, *self.na_values))} == {str}
            and self.date_order in _DATE_ORDERS
            and self.decimal in (None, ".", ",")
            and type(self.first_year) is int
            and 0 < self.first_year < 10_000
        )


NUMBER = ColumnType()


@dataclass(frozen=True)
class PassthroughType(ColumnType):
    """Text that is copied to the output without normalization. Only an empty cell is missing."""

    type: str = "text"


@dataclass(frozen=True, eq=False)
class Schema:
    """The columns of a table, or those that a model expects in its input.

    Attributes
    ----------
    names : list of str
        The column names, in order.
    column_types : dict of str to ColumnType
        Types by column name. Plain numeric columns are omitted, since there may be millions.
    format : str
        The format that the table was read from.
    has_header : bool
        Whether the input named its columns.
    decimal : {".", ","} or None
        The decimal separator of the input, if known.
    target : str or None
        In a model's schema, the target column.
    optional : frozenset of str
        In a model's schema, the columns that are not features and may be absent.
    columns_with_zeros : frozenset of str
        Those of the first two and last two columns that have a zero, which LIBSVM lines omit.
    """

    names: list[str]
    column_types: dict[str, ColumnType] = field(default_factory=dict)
    format: str = "array"
    has_header: bool = True
    decimal: str | None = None
    target: str | None = None
    optional: frozenset[str] = frozenset()
    columns_with_zeros: frozenset[str] = frozenset()

    @cached_property
    def column_indices(self) -> dict[str, int]:
        """The index of each column, by name."""
        return dict(zip(self.names, range(len(self.names)), strict=True))

    @cached_property
    def inputs(self) -> "Schema":
        """The schema without the target column."""
        if self.target is None:
            return self
        names = self.names.copy()
        with suppress(ValueError):
            names.remove(self.target)
        column_types = self.column_types.copy()
        column_types.pop(self.target, None)
        schema = self.with_columns(names, column_types)
        return replace(schema, target=None, optional=self.optional - {self.target})

    @cached_property
    def vectors(self) -> dict[str, list[str]]:
        """The columns `NAME[0]`, `NAME[1]`, ... that hold the elements of each vector `NAME`."""
        names = [] if self.absent_is_zero else self.names
        return {
            name: list(takewhile(self.__contains__, (f"{name}[{index}]" for index in count())))
            for name in (element[:-3] for element in names if element.endswith("[0]"))
            if f"{name}[1]" in self
        }

    @cached_property
    def nested_names(self) -> list[str]:
        """The column names, with the name of each vector in place of its elements."""
        return self.nest_names(self.names)

    def nest_names(self, names: list[str]) -> list[str]:
        """Replace the elements of each vector in `names` with the vector's name."""
        vector_names = {element: name for name in self.vectors for element in self.vectors[name]}
        return list(dict.fromkeys(vector_names.get(name, name) for name in names))

    @property
    def absent_is_zero(self) -> bool:
        """Whether a column that a row omits is zero, as in LIBSVM files."""
        return self.format in INDEXED_FORMATS

    def __contains__(self, name: object) -> bool:
        return name in self.column_indices

    def get_column_index(self, name: str) -> int:
        """Return the index of a column, or raise `InputError` with the closest name."""
        index = self.column_indices.get(name)
        if index is not None:
            return index
        similar_names = get_close_matches(name[:200], self.names[:5000], n=1)
        if similar_names:
            hint = f"Did you mean {quote_value(similar_names[0])}?"
        else:
            hint = f"It has {quote_values(self.names)}."
        raise InputError(f"The data has no column {quote_value(name)}. {hint}", "missing_column")

    def get_column_indices(self, names: Sequence[str]) -> Sequence[int]:
        """Return the index of each column, as a `range` if the columns are contiguous."""
        if len(names) == 1:
            index = self.get_column_index(names[0])
            return range(index, index + 1)
        if index_range := self._find_contiguous_range(names):
            return index_range
        try:
            return [self.column_indices[name] for name in names]
        except KeyError:
            return list(map(self.get_column_index, names))

    def _find_contiguous_range(self, names: Sequence[str]) -> range | None:
        with suppress(IndexError, ValueError):
            start = self.names.index(names[0], 0, len(self.names) - len(names) + 1)
            if self.names[start : start + len(names)] == names:
                return range(start, start + len(names))
        return None

    def get_column_type(self, name: str) -> ColumnType:
        """Return the type of a column, without checking that the column exists."""
        return self.column_types.get(name, NUMBER)

    def get_type_name(self, name: str) -> str:
        """Return the type name that the API reports. An unknown column raises `InputError`."""
        self.get_column_index(name)
        return self.get_column_type(name).display_type

    def select(self, names: Sequence[str]) -> "Schema":
        """Return the schema of the columns `names`, in that order."""
        selected = set(names)
        column_types = {
            name: entry for name, entry in self.column_types.items() if name in selected
        }
        return replace(
            self.with_columns(list(names), column_types),
            target=self.target if self.target in selected else None,
            optional=self.optional & selected,
        )

    def with_columns(self, names: list[str], column_types: dict[str, ColumnType]) -> "Schema":
        """Return a copy with other column names and types."""
        return replace(self, names=names, column_types=column_types)

    def to_prediction_schema(self, target: str | None, features: Sequence[str]) -> "Schema":
        """Return a model's schema, in which `features` are required and other columns optional."""
        if index_range := self._find_contiguous_range(features):
            optional = self.names[: index_range.start] + self.names[index_range.stop :]
        else:
            optional = exclude_names(self.names, set(features))
        return replace(self, target=target, optional=frozenset(optional))

    def match_columns(
        self, input_names: Sequence[str], absent_is_zero: bool
    ) -> tuple[dict[str, int], list[str]]:
        """Match input columns to this schema, by exact name and then by normalized name.

        Parameters
        ----------
        input_names : sequence of str
            The column names of the input.
        absent_is_zero : bool
            If true, only exact names match and no column is required.

        Returns
        -------
        input_indices : dict of str to int
            The index in `input_names` of each schema column that the input has.
        unknown_names : list of str
            The input columns that are not in this schema.
        """
        input_indices = dict(zip(input_names, range(len(input_names)), strict=True))
        unknown_names = list(filterfalse(self.column_indices.__contains__, input_indices))
        unmatched = {input_indices.pop(name): name for name in unknown_names}
        if absent_is_zero:
            return input_indices, unknown_names
        absent_names = list(filterfalse(input_indices.__contains__, self.names))
        if unmatched and absent_names:
            normalized_indices = {normalize_name(name): index for index, name in unmatched.items()}
            for name in absent_names:
                index = normalized_indices.pop(normalize_name(name), None)
                if index is not None:
                    input_indices[name] = index
                    del unmatched[index]
        required_names = [
            name for name in absent_names if name not in input_indices and name not in self.optional
        ]
        if required_names:
            raise InputError(
                f"The input lacks {quote_values(self.nest_names(required_names))}, which the model "
                "requires. Add the column; a missing value may be empty or null.",
                "missing_column",
            )
        return input_indices, list(unmatched.values())

    def get_names_for_width(self, column_count: int, may_have_target: bool) -> list[str]:
        """Name the columns of headerless input: the inputs, all columns, or the features alone."""
        features = exclude_names(self.inputs.names, self.optional)
        for names in (self.inputs.names, self.names if may_have_target else [], features):
            if len(names) == column_count:
                return names
        raise self.make_width_error("Each row", column_count)

    def make_width_error(self, subject: str, column_count: int) -> InputError:
        names = self.inputs.names
        return InputError(
            f"{subject} has {column_count:,} values, and the model takes {len(names):,}: "
            f"{quote_values(names)}."
        )

    def to_json(self) -> dict[str, Any]:
        """Return the stored form. Datasets and model files of every release use these keys."""
        return {
            "names": self.names,
            "styles": {
                name: column_type.to_json() for name, column_type in self.column_types.items()
            },
            "format": self.format,
            "has_header": self.has_header,
            "decimal": self.decimal,
            "target": self.target,
            "optional": sorted(self.optional),
            **({"zeros": sorted(self.columns_with_zeros)} if self.columns_with_zeros else {}),
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any], validate: bool = True) -> "Schema":
        """Invert `to_json`. Set `validate` to false only for data that the service wrote."""
        with suppress(AttributeError, KeyError, TypeError):
            schema = cls(
                stored["names"],
                {name: ColumnType.from_json(entry) for name, entry in stored["styles"].items()},
                format=stored["format"],
                has_header=stored["has_header"],
                decimal=stored["decimal"],
                target=stored["target"],
                optional=frozenset(stored["optional"]),
                columns_with_zeros=frozenset(map(str, stored.get("zeros", []))),
            )
            if not validate or schema._is_consistent():
                return schema
        raise InvalidFileError("The stored schema is corrupt.")

    def _is_consistent(self) -> bool:
        return (
            isinstance(self.names, list)
            and {*map(type, self.names)} <= {str}
            and len(self.column_indices) == len(self.names)
            and all(name in self for name in (*self.optional, *self.column_types))
            and isinstance(self.format, str)
            and self.decimal in (None, ".", ",")
            and (self.target is None or self.target in self)
            and all(map(ColumnType.is_valid, self.column_types.values()))
        )
