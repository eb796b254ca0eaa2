"""The canonical text of numbers, booleans and dates, whatever format they were read from."""

import numpy as np
import orjson


def format_number(value: float) -> str:
    """Return the shortest text that round-trips, with no fraction for an integer: 7.0 is "7"."""
    return str(int(value)) if value.is_integer() and abs(value) < 1e18 else repr(value)


def format_numbers(values: np.ndarray) -> list[str]:
    """Vectorized `format_number`."""
    # Adding 0.0 turns -0.0 into 0.0.
    encoded = orjson.dumps(values + 0.0, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1] + b","
    texts = encoded.replace(b".0,", b",").decode().split(",")[: len(values)]
    # orjson and `repr` can differ outside this range of magnitudes.
    magnitudes = np.abs(values)
    is_in_range = (magnitudes >= 1e-3) & (magnitudes < 1e15)
    for index in np.flatnonzero(~is_in_range & (values != 0)).tolist():
        texts[index] = format_number(float(values[index]))
    return texts


def format_column(values: np.ndarray, type_name: str) -> list[str | None]:
    """Format a stored "number", "boolean" or "date" column. NaN becomes None."""
    unique_values, inverse = np.unique(values, return_inverse=True)
    unique_values = unique_values[~np.isnan(unique_values)]
    if type_name == "date":
        timestamps = np.rint(unique_values * 86_400_000).astype("datetime64[ms]")
        texts = np.datetime_as_string(timestamps, unit="auto").tolist()
    elif type_name == "boolean":
        texts = ["true" if value else "false" for value in unique_values]
    else:
        texts = format_numbers(unique_values)
    return list(np.array([*texts, None], dtype=object)[inverse])
