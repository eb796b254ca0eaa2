"""The Numba type of a SIMD vector, its arithmetic operators, and LLVM code generation for it."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

VECTOR_BYTES = 64
INT32, INT64 = ir.IntType(32), ir.IntType(64)


class Vector(types.Type):
    """`vector_count` concatenated vectors of 64 bytes, with elements of the Numba type `dtype`."""

    def __init__(self, dtype: Any, vector_count: int = 1) -> None:
        self.dtype = dtype
        self.lane_count = vector_count * 8 * VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype}, {vector_count})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


class Emitter:
    """Emits the LLVM instructions of one operation. A `position` indexes its arguments."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder = context, builder
        self.arguments = list(zip(signature.args, values, strict=True))
        self.vector_type = find_vector_type(signature.return_type, *signature.args)
        self.llvm_type = context.get_value_type(self.vector_type)
        self.bits, self.lane_count = self.vector_type.dtype.bitwidth, self.vector_type.lane_count
        self.quad_starts = range(0, self.lane_count, 4)
        self.mantissa_bits, self.exponent_bias = (23, 127) if self.bits == 32 else (52, 1023)
        self.integer_type = ir.VectorType(ir.IntType(self.bits), self.lane_count)

    def get_scalar(self, position: int, value_type: Any) -> Any:
        argument_type, value = self.arguments[position]
        return self.context.cast(self.builder, value, argument_type, value_type)

    def get_vector(self, position: int) -> Any:
        argument_type, value = self.arguments[position]
        if argument_type == self.vector_type:
            return value
        return self.broadcast_scalar(self.get_scalar(position, self.vector_type.dtype))

    def broadcast_scalar(self, value: Any) -> Any:
        empty = ir.Constant(ir.VectorType(value.type, self.lane_count), ir.Undefined)
        first = self.builder.insert_element(empty, value, INT32(0))
        return self.shuffle_lanes(first, first, [0] * self.lane_count)

    def shuffle_lanes(self, left: Any, right: Any, order: Any) -> Any:
        mask = ir.Constant(ir.VectorType(INT32, len(order)), list(order))
        return self.builder.shuffle_vector(left, right, mask)

    def make_constant(self, value: float, value_type: Any = None) -> Any:
        return ir.Constant(value_type or self.llvm_type, [value] * self.lane_count)

    def get_pointer(self, count: int, extra: Any = None) -> Any:
        """Point to `count` elements at arguments 0 (an array) and 1 (an offset), plus `extra`."""
        array, value = self.arguments[0]
        data = self.context.make_array(array)(self.context, self.builder, value).data
        offset = self.get_scalar(1, types.intp)
        pointer = self.builder.gep(
            data, [offset if extra is None else self.builder.add(offset, extra)]
        )
        element = self.context.get_value_type(array.dtype)
        return self.builder.bitcast(pointer, ir.VectorType(element, count).as_pointer())

    def call_intrinsic(self, name: str, *values: Any) -> Any:
        function_type = ir.FunctionType(self.llvm_type, [self.llvm_type] * len(values))
        name = f"llvm.{name}.v{self.lane_count}f{self.bits}"
        return self.builder.call(
            cgutils.get_or_insert_function(self.builder.module, function_type, name), values
        )

    def select_by_comparison(self, relation: str, left: Any, right: Any) -> Any:
        return self.builder.select(self.builder.fcmp_ordered(relation, left, right), left, right)

    def reduce_lanes(self, combine: Callable[[Any, Any], Any]) -> Any:
        value, count = self.get_vector(0), self.lane_count
        while count > 1:
            count //= 2
            halves = (
                self.shuffle_lanes(value, value, range(index, index + count))
                for index in (0, count)
            )
            value = combine(*halves)
        return self.builder.extract_element(value, INT32(0))

    def evaluate_polynomial(self, coefficients: list[Any], x: Any) -> Any:
        value = coefficients[-1]
        for coefficient in coefficients[-2::-1]:
            value = self.call_intrinsic("fmuladd", value, x, coefficient)
        return value

    def get_index_pointer(self, value_type: Any) -> Any:
        """Point to a `value_type` at arguments 2 (an array) and 3 (an offset)."""
        array, value = self.arguments[2]
        data = self.context.make_array(array)(self.context, self.builder, value).data
        data = self.builder.gep(data, [self.get_scalar(3, types.intp)])
        return self.builder.bitcast(data, value_type.as_pointer())

    def load_indices(self, count: int, value_type: Any = INT32) -> list[Any]:
        """Load `count` unsigned integers from `get_index_pointer`."""
        data = self.get_index_pointer(value_type)
        entries = (
            self.builder.load(self.builder.gep(data, [INT32(index)])) for index in range(count)
        )
        return [self.builder.zext(entry, INT64) for entry in entries]

    def transpose_quads(self, rows: list[Any]) -> list[Any]:
        """Transpose four vectors within each group of four lanes, which is a cheap shuffle."""

        def shuffle_quads(left: Any, right: Any, pattern: tuple[int, ...]) -> Any:
            order = [
                start + lane % 4 + self.lane_count * (lane // 4)
                for start in self.quad_starts
                for lane in pattern
            ]
            return self.shuffle_lanes(left, right, order)

        interleaved = [
            shuffle_quads(rows[index], rows[index + 1], pattern)
            for pattern in ((0, 4, 1, 5), (2, 6, 3, 7))
            for index in (0, 2)
        ]
        return [
            shuffle_quads(interleaved[index], interleaved[index + 1], pattern)
            for index in (0, 2)
            for pattern in ((0, 1, 4, 5), (2, 3, 6, 7))
        ]

    def concatenate_vectors(self, vectors: list[Any]) -> Any:
        while len(vectors) > 1:
            order = range(2 * vectors[0].type.count)
            vectors = [
                self.shuffle_lanes(vectors[index], vectors[index + 1], order)
                for index in range(0, len(vectors), 2)
            ]
        return vectors[0]


def find_vector_type(*value_types: Any) -> Any:
    return next((value_type for value_type in value_types if isinstance(value_type, Vector)), None)


def build_intrinsic(signature: Any, emit_code: Callable[[Emitter], Any]) -> Any:
    """Return the (signature, code generator) pair that a Numba intrinsic must return."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = emit_code(Emitter(context, builder, signature, values))
        return context.get_dummy_value() if signature.return_type == types.void else result

    return signature, generate_code


def _register_operator(function: Any, name: str) -> None:
    type_callable(function)(lambda context: lambda left, right: find_vector_type(left, right))

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        emitter = Emitter(context, builder, signature, values)
        if isinstance(emitter.vector_type.dtype, types.Integer):
            return getattr(builder, name[1:])(emitter.get_vector(0), emitter.get_vector(1))
        return getattr(builder, name)(
            emitter.get_vector(0), emitter.get_vector(1), flags=["contract"]
        )

    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *pair)(generate_code)


for _function, _name in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _register_operator(_function, _name)
