"""A whole model as one ONNX file: preprocessing, kernels, labels and probabilities.

The graph scans the rows one at a time, so its memory does not grow with n_rows × n_support.
"""

import json
from itertools import compress

import numpy as np
import onnx
from onnx import helper

from kernmill_solver import __version__
from kernmill_solver.common.errors import InputError
from kernmill_solver.model.decision import get_problems_by_class
from kernmill_solver.model.intervals import ConformalIntervals
from kernmill_solver.model.machine import KernelMachine
from kernmill_solver.model.model import Model
from kernmill_solver.onnx_export.graph import GraphBuilder, describe_tensor
from kernmill_solver.onnx_export.machine import add_machine
from kernmill_solver.preprocessing.encoder import Encoder

_OPSET_VERSIONS = {"": 18, "ai.onnx.ml": 2}
_IR_VERSION = 8
_OUTPUT_NAMES = ("predictions", "scores", "probabilities")


def export_to_onnx(model: Model, coverage: float | None = None) -> bytes:
    """Serialize `model` as ONNX, with the inputs, outputs and data that docs/export.md lists.

    Parameters
    ----------
    model : Model
    coverage : float, optional
        For regression, adds the output `intervals` with this coverage.

    Returns
    -------
    bytes

    Raises
    ------
    InputError
        With code `not_exportable`, if the model has a precomputed kernel or free text, or is too
        large.
    """
    encoder = model.predictor.features.encoder
    if encoder is None or model.predictor.features.gram_columns:
        raise InputError(
            "A model with a precomputed kernel cannot be exported to ONNX. "
            "Export it in Kernmill's format.",
            "not_exportable",
        )
    # Preprocessing parameters are training data, so those that affect no output are omitted.
    machine = model.predictor.machine.drop_canceling_columns()
    graph = GraphBuilder()
    output_names = _OUTPUT_NAMES if coverage is None else (*_OUTPUT_NAMES, "intervals")
    inputs, matrix, columns = _add_inputs(
        graph, model, encoder, machine.find_used_columns(), output_names
    )
    row_graph = _build_row_graph(graph, encoder, machine, model.predictor.decision.n_classes)
    scores = graph.add_node("Scan", matrix, body=row_graph, num_scan_inputs=1)
    outputs = _add_outputs(graph, model, scores)
    if coverage is not None:
        outputs.append(_add_intervals(graph, model.get_intervals(coverage), coverage))
    onnx_model = helper.make_model(
        graph.build_graph("kernmill", inputs, outputs),
        opset_imports=[helper.make_opsetid(*item) for item in _OPSET_VERSIONS.items()],
        ir_version=_IR_VERSION,
        producer_name="kernmill",
        producer_version=__version__,
    )
    metadata = {
        "columns": columns,
        "classes": model.classes,
        "threshold": model.threshold,
        "positive_class": model.positive_class,
        "decision_threshold": model.decision_threshold,
    }
    helper.set_model_props(onnx_model, {key: json.dumps(value) for key, value in metadata.items()})
    return bytes(onnx_model.SerializeToString())


def _add_inputs(
    graph: GraphBuilder,
    model: Model,
    encoder: Encoder,
    is_column_used: np.ndarray,
    output_names: tuple[str, ...],
) -> tuple[list[onnx.ValueInfoProto], str, list[str]]:
    """Return the inputs, the matrix whose rows `Encoder.to_onnx` takes, and the input columns."""
    if not encoder.text_features:
        indices = [model.schema.inputs.get_column_index(name) for name in encoder.numeric_features]
        matrix = describe_tensor("input", float, "rows", len(model.columns))
        return [matrix], graph.add_node("Gather", "input", indices, axis=1), model.columns
    # The inputs and the outputs of an ONNX graph share one namespace.
    input_names = {
        name: f"{name}.input" if name in output_names else name for name in encoder.features
    }
    tensors = [input_names[name] for name in encoder.numeric_features]
    for generator in encoder.generators:
        for feature in generator.features if generator.reads_text else []:
            vocabulary = {"": -1}
            is_used = is_column_used[encoder.get_generated_indices(generator, feature)]
            if is_used.any():
                column_type = model.schema.get_column_type(feature)
                vocabulary = generator.build_onnx_vocabulary(feature, column_type, is_used)
            codes = graph.add_node(
                "LabelEncoder",
                input_names[feature],
                domain="ai.onnx.ml",
                keys_strings=list(vocabulary),
                values_int64s=list(vocabulary.values()),
                default_int64=-1,
            )
            tensors.append(graph.cast_to_double(codes))
    text_features = set(encoder.text_features)
    columns = [name for name in model.columns if name in input_names]
    inputs = [
        describe_tensor(input_names[name], object if name in text_features else float, "rows", 1)
        for name in columns
    ]
    return inputs, graph.add_node("Concat", *tensors, axis=1), columns


def _build_row_graph(
    parent: GraphBuilder, encoder: Encoder, machine: KernelMachine, n_classes: int
) -> onnx.GraphProto:
    """Build the subgraph that maps one input row to its scores."""
    graph = GraphBuilder(parent)
    row = graph.generate_name()
    used_features = set(compress(encoder.source_features, machine.find_used_columns()))
    if used_features:
        encoded = encoder.to_onnx(graph, row, used_features)
        outputs = add_machine(
            graph, machine, encoded, np.sort(encoder.get_output_indices(used_features))
        )
    else:
        outputs = graph.add_node("Identity", machine.biases)
    if n_classes > 2:
        problems, signs = get_problems_by_class(n_classes)
        margins = graph.add_node("Mul", graph.add_node("Gather", outputs, problems), signs)
        min_margins = graph.add_node("ReduceMin", margins, [1], keepdims=0)
        scores = describe_tensor(min_margins, float, n_classes)
    else:
        scores = describe_tensor(graph.add_node("Gather", outputs, 0), float)
    return graph.build_graph("row", [describe_tensor(row, float, "inputs")], [scores])


def _add_intervals(
    graph: GraphBuilder, intervals: ConformalIntervals, coverage: float
) -> onnx.ValueInfoProto:
    """Add `ConformalIntervals.compute_bounds`, with the interpolation as a sum of clipped ramps."""
    knots, half_widths = intervals.knots, intervals.compute_half_widths(coverage)
    predictions = centers = graph.add_node("Unsqueeze", "predictions", [1])
    if (offset := intervals.log_offset) is not None:
        shifted = graph.add_node("Add", predictions, float(offset))
        centers = graph.add_node("Log", graph.add_node("Max", shifted, np.finfo(float).tiny))
    ramps = graph.add_node("Max", graph.add_node("Sub", centers, knots), 0.0)
    ramps = graph.add_node("Min", ramps, np.diff(knots, append=knots[-1]))
    slopes = np.append(np.diff(half_widths) / np.diff(knots), 0)
    widths = graph.add_node("Add", graph.add_node("MatMul", ramps, slopes[:, None]), half_widths[0])
    bounds = graph.add_node("Add", centers, graph.add_node("Mul", widths, [-1.0, 1.0]))
    if offset is not None:
        bounds = graph.add_node("Sub", graph.add_node("Exp", bounds), float(offset))
    lower_bounds = graph.add_node("Min", predictions, intervals.lower_bound)
    graph.add_node("Max", bounds, lower_bounds, output="intervals")
    return describe_tensor("intervals", float, "rows", 2)


def _add_outputs(graph: GraphBuilder, model: Model, scores: str) -> list[onnx.ValueInfoProto]:
    """Add `DecisionRule.predict_from_scores`, with labels in place of class indices."""
    decision = model.predictor.decision
    is_multiclass = decision.n_classes > 2
    if link := decision.log_link:
        scores = graph.add_node("Mul", graph.add_node("Exp", scores), float(link.factor))
        scores = graph.add_node("Sub", scores, float(link.offset))
        scores = graph.add_node(
            "Min", graph.add_node("Max", scores, link.bounds[0]), link.bounds[1]
        )
    if decision.task == "regression":
        graph.add_node("Identity", scores, output="predictions")
    else:
        if is_multiclass:
            indices = graph.add_node("ArgMax", scores, axis=1, keepdims=0)
        else:
            comparison = "GreaterOrEqual" if decision.task == "one_class" else "Greater"
            is_positive = graph.add_node(comparison, scores, decision.cutoff)
            indices = graph.add_node("Cast", is_positive, to=onnx.TensorProto.INT64)
        graph.add_node("Gather", model.labels, indices, output="predictions")
    graph.add_node("Identity", scores, output="scores")
    prediction_dtype = float if decision.task == "regression" else model.labels.dtype
    score_shape = [decision.n_classes] if is_multiclass else []
    outputs = [
        describe_tensor("predictions", prediction_dtype, "rows"),
        describe_tensor("scores", float, "rows", *score_shape),
    ]
    if decision.slope is not None:
        logits = graph.add_node("Mul", scores, decision.slope)
        if not is_multiclass:
            logits = graph.add_node("Add", logits, decision.intercept)
            logits = graph.add_node("Mul", graph.add_node("Unsqueeze", logits, [1]), [0.0, 1.0])
        graph.add_node("Softmax", logits, axis=1, output="probabilities")
        outputs.append(describe_tensor("probabilities", float, "rows", decision.n_classes))
    return outputs
