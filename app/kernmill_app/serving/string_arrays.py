"""Concatenation of Arrow binary arrays, without creating a Python object per element."""

import pyarrow as pa
import pyarrow.compute as pc


def join_elementwise(*operands: bytes | pa.Array, separator: bytes = b"") -> pa.Array:
    """Concatenate the elements of `operands` at each index. Scalars are broadcast."""
    return pc.binary_join_element_wise(*operands, separator)


def concatenate_elements(strings: pa.Array) -> pa.Buffer:
    """Return all elements as one buffer, without a copy. `strings` must not be a slice."""
    return strings.buffers()[2][: strings.total_values_length]
