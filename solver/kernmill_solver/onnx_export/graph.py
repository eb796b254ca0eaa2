"""A builder of ONNX graphs."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from kernmill_solver.common.errors import InputError

# A protocol buffer is limited to 2 GiB.
_MAX_CONSTANT_BYTES = 1_900_000_000


class GraphBuilder:
    """Collects nodes and constants. Tensors are referred to by name, and floats are float64.

    Parameters
    ----------
    parent : GraphBuilder, optional
        The enclosing graph, whose tensor names a subgraph must not reuse.
    """

    def __init__(self, parent: "GraphBuilder | None" = None) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._name_counter: Iterator[int] = parent._name_counter if parent else count()
        self._constant_bytes = 0

    def generate_name(self) -> str:
        return f"kernmill/{next(self._name_counter)}"

    def check_capacity(self, n_bytes: int) -> None:
        """Raise `InputError` if a further constant of `n_bytes` would not fit in the file."""
        if self._constant_bytes + n_bytes > _MAX_CONSTANT_BYTES:
            raise InputError(
                "The model is too large for one ONNX file. Export it in Kernmill's format.",
                "not_exportable",
            )

    def add_constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64) if array.dtype.kind in "iu" else array
        self.check_capacity(array.nbytes)
        self._constant_bytes += array.nbytes
        name = self.generate_name()
        self._constants.append(numpy_helper.from_array(array, name))
        return name

    def add_node(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Add a node and return its output's name. Inputs that are not names become constants."""
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = output or self.generate_name()
        self._nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def sum_axis(self, tensor: str, axis: int) -> str:
        return self.add_node("ReduceSum", tensor, [axis], keepdims=0)

    def sum_by_group(self, tensor: str, groups: np.ndarray, n_groups: int) -> str:
        """Add the equivalent of `np.bincount(groups, tensor, n_groups)`."""
        return self.add_node("ScatterElements", np.zeros(n_groups), groups, tensor, reduction="add")

    def cast_to_double(self, tensor: str) -> str:
        return self.add_node("Cast", tensor, to=onnx.TensorProto.DOUBLE)

    def build_graph(
        self,
        name: str,
        inputs: Sequence[onnx.ValueInfoProto],
        outputs: Sequence[onnx.ValueInfoProto],
    ) -> onnx.GraphProto:
        return helper.make_graph(self._nodes, name, inputs, outputs, self._constants)


def describe_tensor(name: str, dtype: Any, *shape: int | str) -> onnx.ValueInfoProto:
    """Declare an input or output of a graph. A string in `shape` names a variable dimension."""
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element_type, shape)
