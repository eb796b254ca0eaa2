"""Fuzz targets. Each mutates a valid input and uses it, and may raise only `InputError`."""

import gzip
import io
import json
import lzma
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import orjson
import pandas as pd
from scipy import sparse

from kernmill_app.api.dependencies.raw_body import validate_document
from kernmill_app.api.schemas.models import KernelWeight
from kernmill_app.api.schemas.predictions import Predictions
from kernmill_app.ingest.uploads import describe_table
from kernmill_app.serving import json_codec, prediction_writer, tensors
from kernmill_app.serving.batches import PredictionBatches
from kernmill_app.serving.model_cache import LoadedModel
from kernmill_solver.common.errors import InputError
from kernmill_solver.common.limits import FileLimits
from kernmill_solver.explain.explainer import Explainer, UnsupportedExplanationError
from kernmill_solver.explain.inputs import describe_inputs
from kernmill_solver.metrics.diagnostics import compute_diagnostics
from kernmill_solver.model.model import Model
from kernmill_solver.onnx_export.export import export_to_onnx
from kernmill_solver.pipeline.memory_estimate import estimate_memory
from kernmill_solver.pipeline.validation import check_job
from kernmill_solver.readers import ReadOptions, read_columns, read_json_rows, read_table
from kernmill_solver.spec import parse_spec
from kernmill_solver.tables import Table
from kernmill_solver.training_data.resolved_job import resolve_job
from tests.fuzzing.mutator import Mutator
from tests.solver.local_jobs import LocalJobs
from tests.solver.readers.helpers import write_to_bytes

LIMITS = FileLimits(max_bytes=1 << 20, max_sparse_columns=10_000, max_cells=100_000)
RELEASED = Path(__file__).parents[1] / "upgrades"
FRAME = pd.DataFrame(
    {
        "id": [f"r{i}" for i in range(12)],
        "size": [1.5, None, -3, 4e6] * 3,
        "when": pd.date_range("2023-01-30", periods=12, freq="77D"),
        "ok": [True, False, True] * 4,
        "zip": ["02139", "NA", "b, c"] * 4,
        "y": ["no", "yes"] * 6,
    }
)
ARFF = (
    "% note\n@relation r\n@attribute size real\n@attribute 'z p' {02139,'b c'}\n"
    "@attribute when date\n@attribute y {0,1}\n@data\n"
)
OPTIONS = [
    *[{}] * 12,
    *({"header": header} for header in (True, False)),
    *({"format": format} for format in ("csv", "libsvm", "json", "jsonl", "arff", "npz")),
    *({"types": {"size": type}} for type in ("date", "boolean", "category", "id")),
    *({"delimiter": "space"}, {"decimal": ","}, {"date_order": "mdy"}, {"encoding": "utf-16"}),
]
SPEC = {
    "dataset": "main",
    "target": "y",
    "id": "id",
    "kernels": [
        {"type": "stump", "columns": "each"},
        {"type": "rbf", "columns": "some", "gamma": [0.5, "scale"]},
        {"type": "chi2", "columns": ["ok"]},
    ],
    "views": {"some": ["size", "zip"], "joined": {"dataset": "other", "columns": ["size"]}},
    "search": {"C": [1, 2], "folds": 2, "metric": "f1"},
    "class_weight": {"yes": 2},
    "evaluate": "cv",
    "scale": "auto",
    "task": "classification",
    **dict.fromkeys(("weight", "group", "nu", "normalize", "promote")),
}


@cache
def build_table_files():
    def to_json(orient, **options):
        return FRAME.to_json(orient=orient, date_format="iso", **options)

    texts = [
        FRAME.to_csv(index=False),
        "Title\n\nsize;when;y\n(kg);;\n1.234,5 kg;31.01.2024 2:30;a\n-2 kg;1.2.24;b\nTotal;;\n",
        "  1   2.5  'a b'\n  2   $3   c\n",
        "1 1:0.5 3:2 # note\n-1 qid:3 2:1e3 40:?\na,b 0:1\n",
        "1 0:1 1:2 2:0.5\n-1 0:2 1:0.5 2:2\n",
        ARFF + "1.5,02139,2024-01-31,0\n?, 'b c',?,1\n",
        ARFF + "{0 2, 3 1}\n{1 'b c',2 2024-01-31}\n",
        to_json("records", lines=True),
        '["a","b"]\n[1,"x"]\n[2,[3]]\n',
        *map(to_json, ("records", "split", "columns")),
        '{"X": [[1, 2], [3, NaN]], "y": [0, 1], "feature_names": ["a", "b"]}',
    ]
    return [
        *(text.encode() for text in texts),
        gzip.compress(texts[0].encode(), mtime=0),
        write_to_bytes(FRAME.to_excel, index=False),
        write_to_bytes(
            FRAME.assign(more=[[1]] * 12).to_parquet, compression=None, store_schema=False
        ),
        write_to_bytes(np.savez, X=np.eye(3), y=np.array(["a", "b", "a"])),
        write_to_bytes(np.save, np.zeros(2, [("a", "f4"), ("b", "U2")])),
        write_to_bytes(sparse.save_npz, sparse.eye_array(9, format="csr"), compressed=False),
    ]


@cache
def train_models():
    """Return the tables, and models that together include every optional component."""
    with tempfile.TemporaryDirectory() as directory:
        jobs = LocalJobs(Path(directory))
        jobs.add_dataset("main", FRAME), jobs.add_dataset("other", FRAME[["id", "size"]])
    stumps = {"kernels": [{"type": "stump", "columns": "each"}], "C": 1, "search": {"folds": 2}}
    models = [
        jobs.train_model(**stumps, id="id", importance=True, scale="quantile"),
        jobs.train_model(
            **stumps | {"kernels": [{"type": "rbf"}, {"type": "linear"}]}, target="zip"
        ),
    ]
    return jobs.tables, models


@cache
def build_model_files():
    released = [
        lzma.decompress(path.read_bytes()) for path in sorted(RELEASED.glob("*/models/*.xz"))
    ]
    return [*(write_to_bytes(model.save) for model in train_models()[1] * 3), *released]


def fuzz_table_file(data):
    mutator = Mutator(data)
    content, options = (
        mutator.draw_item(build_table_files()),
        ReadOptions(**mutator.draw_item(OPTIONS)),
    )
    model = mutator.draw_item([None, None, train_models()[1][0]])
    is_archive = content.startswith(b"PK") and mutator.draw_index(4) < 3
    with tempfile.NamedTemporaryFile() as file:
        file.write(mutator.mutate_member(content) if is_archive else mutator.mutate_bytes(content))
        file.flush()
        table = read_table(file.name, options=options, schema=model and model.schema, limits=LIMITS)
    stored = Table.load(io.BytesIO(write_to_bytes(table.save)))
    assert orjson.dumps(describe_table(stored)) == orjson.dumps(describe_table(table))
    for name in stored.names[:10]:
        assert len(stored.get_strings(name)) == table.n_rows > 0
    if model:
        _check_prediction(model.predict(table))


def fuzz_model_file(data):
    mutator = Mutator(data)
    content = mutator.draw_item(build_model_files())
    arrays = dict(np.load(io.BytesIO(content)))
    headers = [name for name in arrays if name.endswith("header")]
    for _ in range(1 + mutator.draw_index(2)):
        name = mutator.draw_item(headers if mutator.draw_index(3) == 2 else arrays)
        if name in headers:
            mutated = mutator.mutate_json(json.loads(arrays[name].tobytes()))
            arrays[name] = np.frombuffer(json.dumps(mutated).encode(), np.uint8)
        else:
            arrays[name] = mutator.mutate_array(arrays[name])
    content = write_to_bytes(np.savez, **arrays)
    if mutator.draw_index(16) == 15:
        content = mutator.draw_item([mutator.mutate_bytes, mutator.mutate_member])(content)
    _exercise_model(Model.load(io.BytesIO(content)))


def _exercise_model(model):
    """Call every operation that a route can call on an imported model."""
    json_codec.encode_json([model.describe(), model.out_of_fold(), model.nbytes])
    model.save(io.BytesIO())
    explainer = Explainer(model)
    for entry in model.kernel_weights(0, 20):
        KernelWeight.model_validate(entry)
    rows = [[value] * len(model.columns) for value in (None, "1", "0")]
    for name, style in model.schema.inputs.column_types.items():
        for row in rows[1:] if style.type == "date" else ():
            row[model.columns.index(name)] = "2024-01-31"
    for operation in (
        lambda: _check_prediction(model.predict_rows(rows[1:])),
        lambda: _check_prediction(model.predict_rows(rows)),
        lambda: explainer.get_capabilities(),
        lambda: explainer.explain(read_json_rows(rows[1:], model.schema), None, 3, None, 2),
        lambda: explainer.compute_curves(span=slice(0, 2)),
        lambda: explainer.describe_ensemble(span=slice(0, 2)),
        lambda: explainer.rank_features(),
        lambda: explainer.list_support_vectors(slice(0, 2)),
        lambda: describe_inputs(model, slice(20), redacted=False),
        lambda: describe_inputs(model, slice(20), redacted=True),
        lambda: model.held_out_predictions and compute_diagnostics(model),
        lambda: model.n_kernels < 5 and export_to_onnx(model),
    ):
        with suppress(InputError, UnsupportedExplanationError):
            operation()


def _check_prediction(prediction):
    Predictions.model_validate_json(json_codec.encode_json({"model": "m", **prediction._asdict()}))


def _mutate_body(mutator, document):
    if mutator.draw_index(3) == 2:
        return mutator.mutate_bytes(json.dumps(document).encode())
    for _ in mutator.draw_repetitions():
        document = mutator.mutate_json(document)
    return json.dumps(document).encode()


def fuzz_json_rows(data):
    mutator, row = Mutator(data), ["r1", 1.5, "2024-01-31", True, "02139"]
    rows = [row, dict(zip(FRAME.columns, row, strict=False))] * mutator.draw_item([1, 5])
    loaded = LoadedModel.from_model("m", train_models()[1][0])
    body = _mutate_body(mutator, {"rows": rows})
    options = prediction_writer.OutputOptions("json", keep=[])
    response = prediction_writer.predict_json_rows(loaded, options, body)
    Predictions.model_validate_json(b"".join(response.body.iter_blocks()))


def fuzz_inference_request(data):
    mutator, model = Mutator(data), train_models()[1][0]
    inputs = [
        {"name": "size", "datatype": "FP32", "shape": [1], "parameters": {"binary_data_size": 4}},
        {"name": "zip", "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 5}},
        {"name": "when", "datatype": "BYTES", "shape": [1, 1], "data": [["2024-01-31"]]},
        {"name": "ok", "datatype": "BOOL", "shape": [1], "data": [True]},
    ]
    document, raw = {"inputs": inputs, "id": "a"}, b"\0\0\0\0\1\0\0\0a"
    if mutator.draw_index(3):
        head = _mutate_body(mutator, document)
    else:
        head, raw = json.dumps(document).encode(), mutator.mutate_bytes(raw)
    document, rest = tensors.split_body(head + raw, len(head))
    request = validate_document(tensors.InferenceRequest, document)
    table = read_columns(tensors.decode_inputs(request, rest), model.schema)
    batches = PredictionBatches(LoadedModel.from_model("m", model), [table])
    body, json_length = tensors.encode_response(request, batches, {"model_name": "m"})
    json.loads(b"".join(body.iter_blocks())[:json_length])


def fuzz_job_spec(data):
    tables = train_models()[0]
    spec = parse_spec(json_codec.decode_json(_mutate_body(Mutator(data), SPEC)))

    def load(name):
        return tables.get(name, tables["other"])

    study = resolve_job(spec, load)
    assert estimate_memory(study, 0, 1) > 0
    check_job(study, load)


TARGETS = {
    "table_file": fuzz_table_file,
    "model_file": fuzz_model_file,
    "json_rows": fuzz_json_rows,
    "inference_request": fuzz_inference_request,
    "job_spec": fuzz_job_spec,
}


def is_accepted(target, data):
    """Return false if the target rejects the mutated input with `InputError`."""
    try:
        with np.errstate(all="ignore"):
            TARGETS[target](data)
    except InputError:
        return False
    return True
