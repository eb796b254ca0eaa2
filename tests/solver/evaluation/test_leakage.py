import numpy as np
import pytest
from scipy import sparse

from kernmill_solver.evaluation.leakage import find_leaked_rows, has_rounded_copies
from kernmill_solver.kernels.cpu.fingerprints import hash_rows


def generate_grid(rng, row_count, level_count, column_count):
    return rng.integers(level_count, size=(row_count, column_count)).astype(float)


def generate_dates(rng, row_count):
    """A date with two columns derived from it, and a store number."""
    days = rng.integers(365, size=row_count)
    angles = days * 2 * np.pi / 365
    return np.column_stack([days, np.sin(angles), np.cos(angles), rng.integers(8, size=row_count)])


LOW_CARDINALITY_GENERATORS = {
    "one_binary_column": lambda rng, count: generate_grid(rng, count, 2, 1),
    "81_combinations": lambda rng, count: generate_grid(rng, count, 3, 4),
    "1024_combinations": lambda rng, count: generate_grid(rng, count, 4, 5),
    "32768_combinations": lambda rng, count: generate_grid(rng, count, 2, 15),
    "two_wide_columns": lambda rng, count: generate_grid(rng, count, 60, 2),
    "skewed": lambda rng, count: rng.geometric(0.7, (count, 5)).astype(float),
    "sorted": lambda rng, count: np.sort(generate_grid(rng, count, 300, 1), axis=0),
    "periodic": lambda rng, count: (np.arange(count)[:, None] % [3, 5]).astype(float),
    "dependent_columns": generate_dates,
}


@pytest.mark.parametrize("name", LOW_CARDINALITY_GENERATORS)
@pytest.mark.parametrize(("training_count", "holdout_count"), [(2000, 400), (300, 1000)])
def test_chance_repeats_are_not_leaks(name, training_count, holdout_count):
    rng, generate = np.random.default_rng(0), LOW_CARDINALITY_GENERATORS[name]
    repeat_count = false_alarm_count = 0
    for _ in range(30):
        training_hashes, X = hash_rows(generate(rng, training_count)), generate(rng, holdout_count)
        repeat_count += np.isin(hash_rows(X), training_hashes).sum()
        false_alarm_count += find_leaked_rows(X, training_hashes).any()
    assert repeat_count > 100
    assert false_alarm_count == 0


@pytest.mark.parametrize("copy_count", [1, 2, 5])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_continuous_repeats_are_leaks_though_training_has_duplicates(copy_count, container):
    rng = np.random.default_rng(0)
    training, X = rng.normal(size=(500, 3)).round(2), rng.normal(size=(200, 3)).round(2)
    X[::10] = training[:20]
    is_leaked = find_leaked_rows(container(X), hash_rows(np.tile(training, (copy_count, 1))))
    assert np.flatnonzero(is_leaked).tolist() == list(range(0, 200, 10))


@pytest.mark.parametrize("column_count", [9, 11, 15, 40])
def test_shuffled_copy_of_binary_rows_is_leaked(column_count):
    rng = np.random.default_rng(0)
    training = generate_grid(rng, 2000, 2, column_count)
    assert find_leaked_rows(rng.permutation(training)[:400], hash_rows(training)).all()


def test_copied_run_is_leaked_among_chance_repeats():
    rng = np.random.default_rng(0)
    training, fresh_rows = generate_grid(rng, 2000, 3, 4), generate_grid(rng, 300, 3, 4)
    is_leaked = find_leaked_rows(np.vstack([training[-100:], fresh_rows]), hash_rows(training))
    assert np.flatnonzero(is_leaked).tolist() == list(range(100))


def generate_with_zero_rows(rng, row_count):
    return rng.normal(size=(row_count, 4)) * (rng.random((row_count, 1)) > 0.3)


def test_point_mass_in_continuous_data_is_not_leaked():
    rng = np.random.default_rng(0)
    training, X = generate_with_zero_rows(rng, 1000), generate_with_zero_rows(rng, 400)
    assert not find_leaked_rows(X, hash_rows(training)).any()


@pytest.mark.parametrize("decimals", [4, 6, 15])
@pytest.mark.parametrize("column_count", [2, 8, 200])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_rounded_copies_are_detected(decimals, column_count, container):
    rng = np.random.default_rng(0)
    support, X = rng.normal(size=(500, column_count)), rng.normal(size=(400, column_count))
    assert not has_rounded_copies(container(X), container(support))
    X[:50] = support[:50].round(decimals)
    assert has_rounded_copies(container(X), container(support))


FRESH_SAMPLE_GENERATORS = LOW_CARDINALITY_GENERATORS | {
    "one_continuous_column": lambda rng, count: rng.normal(size=(count, 1)),
    "heavy_tails": lambda rng, count: rng.standard_cauchy((count, 2)),
    "zero_rows": generate_with_zero_rows,
    "constant": lambda rng, count: np.ones((count, 3)),
}


@pytest.mark.parametrize("name", FRESH_SAMPLE_GENERATORS)
@pytest.mark.parametrize("support_count", [1, 100, 5000])
def test_fresh_rows_are_not_rounded_copies(name, support_count):
    rng, generate = np.random.default_rng(0), FRESH_SAMPLE_GENERATORS[name]
    for _ in range(5):
        assert not has_rounded_copies(generate(rng, 400), generate(rng, support_count))
