import numpy as np
import pyarrow as pa
import pytest

from kernmill_solver.parsing.block_parser import parse_plain_columns
from kernmill_solver.parsing.missing import MISSING_NUMBER


def parse_rows(rows, decimal):
    cells = pa.array([cell for row in rows for cell in row], pa.large_string())
    return parse_plain_columns(cells, np.ones(len(rows[0]), bool), decimal)


@pytest.mark.parametrize("decimal", [".", ",", None])
def test_every_missing_token_is_nan(decimal):
    values, is_plain = parse_rows([["1", token] for token in sorted(MISSING_NUMBER)], decimal)
    assert is_plain.all()
    assert np.isnan(values[:, 1]).all()


@pytest.mark.parametrize(("decimal", "plain_indices"), [(".", [0, 1]), (",", [0, 2]), (None, [0])])
def test_codes_text_and_other_separators_are_not_plain(decimal, plain_indices):
    rows = [["1"] * 6, ["-2e3", "0.5", "0,5", "02139", "1234567890123456", "a"]]
    values, is_plain = parse_rows(rows, decimal)
    assert np.flatnonzero(is_plain).tolist() == plain_indices
    assert values[1, is_plain].tolist() == [-2000, 0.5][: len(plain_indices)]
