import io

import numpy as np
import pytest
from scipy import sparse

from kernmill_solver.common.errors import InputError
from kernmill_solver.model.input_ranges import InputRanges
from kernmill_solver.model.model import Model
from kernmill_solver.readers import read_array
from kernmill_solver.tables import Table
from tests.solver.local_jobs import SINGLE_FIT
from tests.solver.model.helpers import edit_model_file, serialize_model


def test_stored_model_warns_of_another_unit_despite_a_training_outlier(jobs):
    rng = np.random.default_rng(0)
    minutes = np.append(rng.uniform(5, 55, 59), 999_999)
    jobs.add_dataset("main", {"minutes": minutes, "x": rng.normal(size=60), "y": minutes > 30})
    model = jobs.train_model(kernels=[{"type": "linear"}], C=1, **SINGLE_FIT)
    model = Model.load(io.BytesIO(serialize_model(model)))
    assert model.predict_rows([[0, 0], [70, 3]]).warnings == []
    for rows in ([[20 * 60, 0]], [[20, 0], [-300, 0]]):
        (warning,) = model.predict_rows(rows).warnings
        assert "'minutes' has values far outside the training range" in warning


def test_bounds_do_not_depend_on_exact_training_values():
    def compute_bounds(low, high):
        table = read_array(np.linspace(low, high, 40)[:, None])
        return InputRanges.from_table(table, table.names).to_arrays()["bounds"].ravel().tolist()

    assert compute_bounds(31_250.17, 88_402.55) == compute_bounds(31_000, 88_000) == [-9e4, 21e4]


@pytest.mark.parametrize(
    ("value", "row_count", "warns"), [(9, 1, False), (9, 10, True), (999, 1, True)]
)
def test_rare_value_warns_only_if_it_is_extreme(value, row_count, warns):
    table = read_array(np.linspace(0, 1, 100)[:, None])
    ranges = InputRanges.from_table(table, table.names)
    table.matrix[:row_count] = value
    assert bool(ranges.check_table(table)) == warns


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_array])
def test_training_rows_without_outliers_cause_no_warning(convert):
    rng = np.random.default_rng(0)
    columns = [rng.lognormal(size=3000), np.arange(3000) == 7, np.ones(3000), np.full(3000, np.nan)]
    table = read_array(np.column_stack(columns))
    ranges = InputRanges.from_table(table, table.names)
    assert ranges.check_table(Table(table.schema, convert(table.matrix))) == []
    assert len(ranges.check_table(Table(table.schema, convert(1000 * table.matrix)))) == 2


@pytest.mark.parametrize(
    ("header_updates", "dtype", "message"),
    [({}, bool, "malformed"), ({"log_link": {"offset": 1}}, float, "log link")],
)
def test_load_rejects_non_float_bounds_and_a_classifier_with_a_log_link(
    jobs, header_updates, dtype, message
):
    def edit_file(header, arrays):
        header.update(header_updates)
        arrays["ranges/bounds"] = arrays["ranges/bounds"].astype(dtype)

    jobs.add_dataset("main", {"x": np.linspace(0, 1, 30), "y": np.arange(30) > 14})
    model = jobs.train_model(kernels=[{"type": "linear"}], C=1, **SINGLE_FIT)
    with pytest.raises(InputError, match=message):
        Model.load(edit_model_file(serialize_model(model), edit_file))
