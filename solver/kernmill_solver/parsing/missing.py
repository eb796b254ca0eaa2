"""The tokens that denote a missing value."""

from kernmill_solver.common.messages import quote_value, quote_values
from kernmill_solver.tables.schema import ColumnType

MISSING_TEXT = frozenset(
    {"", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL", "\\N"}
)
# Tokens such as "none" and "-" can be levels of a category, but never numbers.
MISSING_NUMBER = MISSING_TEXT | {
    *("na", "NAN", "NaT", "n.a.", "N.A.", "None", "none", "Null", "nil", "missing"),
    *(".", "..", "-", "--", "–", "—", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!"),
}
_MISSING_TEXT_EXCEPT_NA = MISSING_TEXT - {"NA"}


def get_missing_tokens(column_type: ColumnType) -> frozenset[str]:
    """Return the tokens that denote a missing value in a category or text column."""
    return _MISSING_TEXT_EXCEPT_NA if column_type.keeps_na else MISSING_TEXT


def describe_na_values(name: str, tokens: list[str]) -> list[str]:
    """Return the warning about `tokens`, which are in a column's `na_values`, if there are any."""
    message = (
        f"Column {quote_value(name)} has {quote_values(tokens)}, read as missing as in training."
    )
    return [message] if tokens else []
