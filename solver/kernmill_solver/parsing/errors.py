"""The errors of the cell parser."""


class CellError(ValueError):
    """A cell is invalid. The message continues a sentence that starts with the cell's value."""

    code = "invalid_input"


class UnitError(CellError):
    """A number has a unit that cannot be converted to that of its column."""


class DateOrderError(CellError):
    """The order of day and month in a date is unknown, or is not that of its column."""

    code = "invalid_file"
