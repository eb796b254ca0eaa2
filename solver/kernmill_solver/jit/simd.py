"""SIMD intrinsics for compiled code.

A `Vector` is 64 bytes of one dtype: one AVX-512 register, two AVX2 registers or four NEON ones.
LLVM selects the instructions, except in `gather_levels`. Vectors support `+ - * /`, with each
other or with scalars. Offsets count elements from the start of a C-contiguous array of any
shape, and are not checked.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from kernmill_solver.jit.vectors import (
    INT32,
    INT64,
    VECTOR_BYTES,
    Emitter,
    Vector,
    build_intrinsic,
    find_vector_type,
)

_FEATURES = getattr(config, "CPU_FEATURES", None)
HAS_AVX512 = "+avx512f" in (get_host_cpu_features() if _FEATURES is None else _FEATURES)
REGISTER_LEVELS = 64
# Callers omit the first argument of these functions, which type checkers cannot know.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic


def allocate_aligned(size: int, dtype: Any) -> np.ndarray:
    """Allocate an array aligned to a cache line, through NumPy, which requests huge pages."""
    memory = np.empty(size + VECTOR_BYTES, dtype)
    return memory[-memory.ctypes.data % VECTOR_BYTES // memory.itemsize :][:size]


@intrinsic
def count_lanes(_: Any, array: Any) -> Any:
    """Return the number of the array's elements per vector."""
    count = Vector(array.dtype).lane_count
    return types.intp(array), lambda context, *_: context.get_constant(types.intp, count)


@intrinsic
def broadcast_like(_: Any, like: Any, value: Any) -> Any:
    """Return `value` in every lane of a vector with the dtype of `like`, an array or a vector."""
    return build_intrinsic(
        (find_vector_type(like) or Vector(like.dtype))(like, value),
        lambda emitter: emitter.get_vector(1),
    )


@intrinsic
def create_lane_indices(_: Any, array: Any) -> Any:
    """Return the vector 0, 1, 2, … with the array's dtype."""
    return build_intrinsic(
        Vector(array.dtype)(array),
        lambda emitter: ir.Constant(emitter.llvm_type, list(map(float, range(emitter.lane_count)))),
    )


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    signature = Vector(array.dtype)(array, offset)
    return build_intrinsic(
        signature,
        lambda emitter: emitter.builder.load(emitter.get_pointer(emitter.lane_count), align=1),
    )


def make_strided_loader(count: int) -> Callable[..., Any]:
    """Return an intrinsic that loads `count` vectors at a `stride`, as one long vector."""

    @intrinsic
    def load_strided(_: Any, array: Any, offset: Any, stride: Any) -> Any:
        def emit_code(emitter: Emitter) -> Any:
            step = emitter.get_scalar(2, types.intp)
            offsets = (emitter.builder.mul(step, step.type(index)) for index in range(count))
            return emitter.concatenate_vectors(
                [
                    emitter.builder.load(
                        emitter.get_pointer(emitter.lane_count // count, extra), align=1
                    )
                    for extra in offsets
                ]
            )

        return build_intrinsic(Vector(array.dtype, count)(array, offset, stride), emit_code)

    return load_strided


@intrinsic
def load_bytes(_: Any, array: Any, offset: Any, like: Any) -> Any:
    """Load one unsigned byte per lane, converted to the dtype of the array `like`."""

    def emit_code(emitter: Emitter) -> Any:
        value = emitter.builder.load(emitter.get_pointer(emitter.lane_count), align=1)
        return emitter.builder.sitofp(
            emitter.builder.zext(value, ir.VectorType(INT32, emitter.lane_count)), emitter.llvm_type
        )

    return build_intrinsic(Vector(like.dtype)(array, offset, like), emit_code)


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    signature = types.void(array, offset, value)
    return build_intrinsic(
        signature,
        lambda emitter: emitter.builder.store(
            emitter.get_vector(2), emitter.get_pointer(emitter.lane_count), align=1
        ),
    )


@intrinsic
def maximum(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise maximum, or `right` where either is NaN."""
    return build_intrinsic(
        left(left, right),
        lambda emitter: emitter.select_by_comparison(
            ">", emitter.get_vector(0), emitter.get_vector(1)
        ),
    )


@intrinsic
def minimum(_: Any, left: Any, right: Any) -> Any:
    """Return the lane-wise minimum, or `right` where either is NaN."""
    return build_intrinsic(
        left(left, right),
        lambda emitter: emitter.select_by_comparison(
            "<", emitter.get_vector(0), emitter.get_vector(1)
        ),
    )


@intrinsic
def select_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Return `np.where(left > right, then, otherwise)`."""

    def emit_code(emitter: Emitter) -> Any:
        greater = emitter.builder.fcmp_ordered(">", emitter.get_vector(0), emitter.get_vector(1))
        return emitter.builder.select(greater, emitter.get_vector(2), emitter.get_vector(3))

    return build_intrinsic(find_vector_type(left, right)(left, right, then, otherwise), emit_code)


@intrinsic
def absolute(_: Any, value: Any) -> Any:
    return build_intrinsic(
        value(value), lambda emitter: emitter.call_intrinsic("fabs", emitter.get_vector(0))
    )


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    return build_intrinsic(
        value(value), lambda emitter: emitter.call_intrinsic("sqrt", emitter.get_vector(0))
    )


@intrinsic
def sum_lanes(_: Any, value: Any) -> Any:
    return build_intrinsic(
        value.dtype(value), lambda emitter: emitter.reduce_lanes(emitter.builder.fadd)
    )


@intrinsic
def reduce_max(_: Any, value: Any) -> Any:
    return build_intrinsic(
        value.dtype(value),
        lambda emitter: emitter.reduce_lanes(lambda a, b: emitter.select_by_comparison(">", a, b)),
    )


def _fit_exp2_coefficients(degree: int) -> list[float]:
    """Fit 2^r on [−½, ½] as 1 + r·q(r), so that a distance of 0 gives exactly 1."""
    nodes = np.cos(np.pi * (np.arange(200) + 0.5) / 200) / 2
    growth = np.expm1(np.log(2) * nodes) / nodes
    fitted = np.polynomial.polynomial.polyfit(nodes, growth, degree - 1, w=np.abs(nodes))
    return [1.0, *map(float, fitted)]


@intrinsic
def exp2(_: Any, value: Any) -> Any:
    """Return 2^value for value ≤ 0, to within 2e-7 in float32 and 3e-14 in float64.

    The exponent is clipped far below the dtype's precision, because subnormal numbers are slow.
    """

    def emit_code(emitter: Emitter) -> Any:
        degree, floor = (5, -60.0) if emitter.bits == 32 else (9, -500.0)
        power = emitter.select_by_comparison(
            ">", emitter.get_vector(0), emitter.make_constant(floor)
        )
        # Adding this rounds to an integer, and leaves it in the low bits.
        magic = emitter.make_constant(1.5 * 2**emitter.mantissa_bits)
        shifted = emitter.builder.fadd(power, magic)
        remainder = emitter.builder.fsub(power, emitter.builder.fsub(shifted, magic))
        fraction = emitter.evaluate_polynomial(
            [emitter.make_constant(c) for c in _fit_exp2_coefficients(degree)], remainder
        )
        exponent = emitter.builder.shl(
            emitter.builder.bitcast(shifted, emitter.integer_type),
            emitter.make_constant(emitter.mantissa_bits, emitter.integer_type),
        )
        result = emitter.builder.add(
            emitter.builder.bitcast(fraction, emitter.integer_type), exponent
        )
        return emitter.builder.bitcast(result, emitter.llvm_type)

    return build_intrinsic(value(value), emit_code)


@intrinsic
def log2(_: Any, value: Any) -> Any:
    """Return log₂ of positive normal numbers, to within 1e-13 in float64."""

    def emit_code(emitter: Emitter) -> Any:
        builder = emitter.builder
        shift = emitter.make_constant(emitter.mantissa_bits, emitter.integer_type)
        raw = builder.bitcast(emitter.get_vector(0), emitter.integer_type)
        low = builder.bitcast(emitter.make_constant(0.5**0.5), emitter.integer_type)
        exponent = builder.ashr(builder.sub(raw, low), shift)
        mantissa = builder.sub(raw, builder.shl(exponent, shift))
        remainder = builder.bitcast(mantissa, emitter.llvm_type)  # between √½ and √2
        z = builder.fdiv(
            builder.fsub(remainder, emitter.make_constant(1.0)),
            builder.fadd(remainder, emitter.make_constant(1.0)),
        )
        coefficients = [
            emitter.make_constant(float(2 / np.log(2) / power)) for power in range(1, 17, 2)
        ]
        exponent = builder.sitofp(
            builder.trunc(exponent, ir.VectorType(INT32, emitter.lane_count)), emitter.llvm_type
        )
        return emitter.call_intrinsic(
            "fmuladd", z, emitter.evaluate_polynomial(coefficients, builder.fmul(z, z)), exponent
        )

    return build_intrinsic(value(value), emit_code)


@intrinsic
def gather_levels(_: Any, table: Any, offset: Any, levels: Any, start: Any) -> Any:
    """Return the vector of table entries indexed by the bytes `levels[start:]`.

    The table starts with the first `REGISTER_LEVELS` entries, which AVX-512 permutes in registers.
    Pairs of entries follow, indexed by two bytes read as one integer, which halves the loads.
    """

    def gather_pairs(emitter: Emitter) -> Any:
        pairs = (
            emitter.builder.add(index, index)
            for index in emitter.load_indices(emitter.lane_count // 2, ir.IntType(16))
        )
        addresses = (emitter.builder.add(pair, pair.type(REGISTER_LEVELS)) for pair in pairs)
        return emitter.concatenate_vectors(
            [
                emitter.builder.load(emitter.get_pointer(2, address), align=1)
                for address in addresses
            ]
        )

    def permute_registers(emitter: Emitter, levels: Any) -> Any:
        name = f"llvm.x86.avx512.vpermi2var.p{'s' if emitter.bits == 32 else 'd'}.512"
        function_type = ir.FunctionType(
            emitter.llvm_type, [emitter.llvm_type, emitter.integer_type, emitter.llvm_type]
        )
        permute = cgutils.get_or_insert_function(emitter.builder.module, function_type, name)
        entries = emitter.make_constant(0.0)
        for start in range(0, REGISTER_LEVELS, 2 * emitter.lane_count):
            addresses = (
                emitter.get_pointer(emitter.lane_count, INT64(index))
                for index in (start, start + emitter.lane_count)
            )
            low, high = (emitter.builder.load(address, align=1) for address in addresses)
            is_in_range = emitter.builder.icmp_unsigned(
                ">=", levels, emitter.make_constant(start, emitter.integer_type)
            )
            entries = emitter.builder.select(
                is_in_range, emitter.builder.call(permute, [low, levels, high]), entries
            )
        return entries

    def emit_code(emitter: Emitter) -> Any:
        if not HAS_AVX512:
            return gather_pairs(emitter)
        builder, result = emitter.builder, cgutils.alloca_once(emitter.builder, emitter.llvm_type)
        levels = builder.load(
            emitter.get_index_pointer(ir.VectorType(ir.IntType(8), emitter.lane_count)), align=1
        )
        high = builder.icmp_unsigned(
            ">=", levels, emitter.make_constant(REGISTER_LEVELS, levels.type)
        )
        any_high = cgutils.is_not_null(
            builder, builder.bitcast(high, ir.IntType(emitter.lane_count))
        )
        with builder.if_else(any_high, likely=False) as (then, otherwise):
            with then:
                builder.store(gather_pairs(emitter), result)
            with otherwise:
                builder.store(
                    permute_registers(emitter, builder.zext(levels, emitter.integer_type)), result
                )
        return builder.load(result)

    return build_intrinsic(Vector(table.dtype)(table, offset, levels, start), emit_code)


@intrinsic
def locate_intervals(_: Any, intervals: Any, offset: Any, x: Any, bits: Any) -> Any:
    """Store the spline interval of each x ≥ 1 in `intervals`, and return its position in [0, 1).

    Each octave has 2^bits equal intervals, so the interval is the exponent and the leading mantissa
    bits. It is stored as an offset into a table with four coefficients per interval.
    """

    def emit_code(emitter: Emitter) -> Any:
        builder = emitter.builder
        bits = emitter.broadcast_scalar(emitter.get_scalar(3, getattr(types, f"int{emitter.bits}")))
        one = emitter.make_constant(
            emitter.exponent_bias << emitter.mantissa_bits, emitter.integer_type
        )
        raw = builder.sub(builder.bitcast(emitter.get_vector(2), emitter.integer_type), one)
        interval = builder.lshr(
            raw,
            builder.sub(emitter.make_constant(emitter.mantissa_bits, emitter.integer_type), bits),
        )
        interval = builder.shl(interval, emitter.make_constant(2, emitter.integer_type))
        builder.store(
            builder.trunc(interval, ir.VectorType(INT32, emitter.lane_count)),
            emitter.get_pointer(emitter.lane_count),
            align=1,
        )
        mask = emitter.make_constant((1 << emitter.mantissa_bits) - 1, emitter.integer_type)
        remainder = builder.or_(builder.and_(builder.shl(raw, bits), mask), one)
        return builder.fsub(
            builder.bitcast(remainder, emitter.llvm_type), emitter.make_constant(1.0)
        )

    return build_intrinsic(x(intervals, offset, x, bits), emit_code)


@intrinsic
def evaluate_spline(
    _: Any, table: Any, offset: Any, intervals: Any, start: Any, positions: Any
) -> Any:
    """Evaluate the cubic spline at `table[offset:]` on the results of `locate_intervals`."""

    def emit_code(emitter: Emitter) -> Any:
        rows = [
            emitter.builder.load(emitter.get_pointer(4, interval), align=1)
            for interval in emitter.load_indices(emitter.lane_count)
        ]
        return emitter.evaluate_polynomial(
            emitter.transpose_quads(
                [emitter.concatenate_vectors(rows[lane::4]) for lane in range(4)]
            ),
            emitter.get_vector(4),
        )

    return build_intrinsic(positions(table, offset, intervals, start, positions), emit_code)


@intrinsic
def accumulate_moments(
    _: Any, moments: Any, offset: Any, intervals: Any, start: Any, positions: Any, weights: Any
) -> Any:
    """Add weight·position^(0, 1, 2, 3) to each interval: the adjoint of `evaluate_spline`."""

    def emit_code(emitter: Emitter) -> None:
        powers = [emitter.get_vector(5)]
        for _ in range(3):
            powers.append(emitter.builder.fmul(powers[-1], emitter.get_vector(4)))
        rows = emitter.transpose_quads(powers)
        for lane, interval in enumerate(emitter.load_indices(emitter.lane_count)):
            quad_start = lane - lane % 4
            row = emitter.shuffle_lanes(
                rows[lane % 4], rows[lane % 4], range(quad_start, quad_start + 4)
            )
            if emitter.bits == 32:
                row = emitter.builder.fpext(row, ir.VectorType(ir.DoubleType(), 4))
            pointer = emitter.get_pointer(4, interval)
            emitter.builder.store(
                emitter.builder.fadd(emitter.builder.load(pointer, align=1), row), pointer, align=1
            )

    return build_intrinsic(
        types.void(moments, offset, intervals, start, positions, weights), emit_code
    )
