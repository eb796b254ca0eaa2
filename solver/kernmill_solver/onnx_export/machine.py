"""`KernelMachine.compute_outputs` for one row, as ONNX nodes."""

from functools import reduce
from typing import assert_never

import numpy as np
from scipy import sparse

from kernmill_solver.kernels.definitions import Matrix, PairwiseMetric, PairwiseTerm, Profile
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.onnx_export.graph import GraphBuilder
from kernmill_solver.tables.matrix import DENSITY_THRESHOLD, to_dense


def add_machine(graph: GraphBuilder, machine: KernelMachine, row: str, columns: np.ndarray) -> str:
    """Add the outputs of `machine`, of shape (n_problems,).

    `row` holds only the matrix `columns`, which are sorted and include all that a kernel reads.
    """
    if machine.clip_bounds is not None:
        bounds = machine.clip_bounds[columns]
        row = graph.add_node("Max", graph.add_node("Min", row, bounds), -bounds)
    support = machine.support
    support = support if isinstance(support, np.ndarray) else sparse.csc_array(support)
    sources, terms = machine.table
    terms = terms[np.argsort(terms["source"], kind="stable")]
    summands = []
    for source_terms in np.split(terms, np.flatnonzero(np.diff(terms["source"])) + 1):
        source = sources[source_terms["source"][0]]
        # A distance does not depend on the origin.
        is_centered = not source.is_distance and source.is_centered(machine.balanced)
        origin = machine.origin[source.columns] * is_centered
        x = graph.add_node("Gather", row, np.searchsorted(columns, source.columns))
        metric = _add_pairwise_metric(graph, source, x, support[:, source.columns], origin)
        for profile in np.unique(source_terms["profile"]):
            profile_terms = source_terms[source_terms["profile"] == profile]
            summands.append(_add_weighted_profiles(graph, metric, profile_terms))
    kernel = reduce(lambda total, summand: graph.add_node("Add", total, summand), summands)
    coefficients = machine.coefficients.tocoo()
    kernel_values = graph.add_node("Gather", kernel, coefficients.col)
    products = graph.add_node("Mul", kernel_values, coefficients.data)
    sums = graph.sum_by_group(products, coefficients.row, machine.n_problems)
    return graph.add_node("Add", sums, machine.biases)


def _add_pairwise_metric(
    graph: GraphBuilder, source: PairwiseTerm, x: str, support: Matrix, origin: np.ndarray
) -> str:
    """Add the metric of `source` between the vector `x` and each row of `support`."""
    n_support, n_columns = support.shape
    if source.power:
        x = graph.add_node("Pow", graph.add_node("Max", x, 0.0), float(source.power))

    def apply_power(values: np.ndarray) -> np.ndarray:
        return np.maximum(values, 0) ** source.power if source.power else values

    def apply_scales(vector: str) -> str:
        if source.scales is None:
            return vector
        return graph.add_node("Mul", vector, source.value_factors)

    # A sparse array's `size` counts only its stored entries.
    is_mostly_zero = support.size < DENSITY_THRESHOLD * n_support * n_columns
    if origin.any() or not is_mostly_zero:
        graph.check_capacity(8 * n_support * n_columns)
        x = apply_scales(graph.add_node("Sub", x, origin))
        z = graph.add_constant(source.scale_values(apply_power(to_dense(support)) - origin))
        if source.metric is PairwiseMetric.DOT:
            return graph.add_node("MatMul", z, x)
        return graph.sum_axis(_add_elementwise_metric(graph, source, x, z), 1)
    # Sum as if every support vector were zero, then correct for the non-zero entries.
    entries, x = sparse.coo_array(support), apply_scales(x)
    at_zero = _add_elementwise_metric(graph, source, x, graph.add_constant(0.0))
    z = graph.add_constant(apply_power(entries.data) * source.value_factors[entries.col])
    at_entries = _add_elementwise_metric(graph, source, graph.add_node("Gather", x, entries.col), z)
    corrections = graph.add_node("Sub", at_entries, graph.add_node("Gather", at_zero, entries.col))
    row_corrections = graph.sum_by_group(corrections, entries.row, n_support)
    metric = graph.add_node("Add", row_corrections, graph.sum_axis(at_zero, 0))
    return graph.add_node("Max", metric, 0.0) if source.is_distance else metric


def _add_elementwise_metric(graph: GraphBuilder, source: PairwiseTerm, x: str, z: str) -> str:
    match source.metric:
        case PairwiseMetric.DOT:
            return graph.add_node("Mul", x, z)
        case PairwiseMetric.INTERSECTION:
            return graph.add_node("Min", x, z)
        case PairwiseMetric.MANHATTAN:
            return graph.add_node("Abs", graph.add_node("Sub", x, z))
        case PairwiseMetric.SQUARED_EUCLIDEAN:
            return _add_squared_difference(graph, x, z)
        case PairwiseMetric.CHI2:
            denominator = graph.add_node("Max", graph.add_node("Add", x, z), np.finfo(float).tiny)
            return graph.add_node("Div", _add_squared_difference(graph, x, z), denominator)
    raise ValueError(f"The metric {source.metric.name} has no ONNX export")


def _add_squared_difference(graph: GraphBuilder, x: str, z: str) -> str:
    difference = graph.add_node("Sub", x, z)
    return graph.add_node("Mul", difference, difference)


def _add_weighted_profiles(graph: GraphBuilder, metric: str, terms: np.ndarray) -> str:
    """Add the sum of `terms`, which share their `metric` and their profile."""
    profile, gamma = Profile(terms["profile"][0]), terms["gamma"][:, None]
    if profile.uses_sqrt:
        metric = graph.add_node("Sqrt", metric)
    match profile:
        case Profile.IDENTITY | Profile.SQRT:
            return graph.add_node("Mul", metric, terms["weight"].sum())
        case Profile.EXP | Profile.SQRT_EXP:
            values = graph.add_node("Exp", graph.add_node("Mul", metric, -gamma))
        case Profile.POLYNOMIAL:
            scaled = graph.add_node("Mul", metric, gamma)
            base = graph.add_node("Add", scaled, terms["coef0"][:, None])
            values = graph.add_node("Pow", base, terms["degree"][:, None].astype(float))
        case _:
            assert_never(profile)
    return graph.sum_axis(graph.add_node("Mul", values, terms["weight"][:, None]), 0)
