import io
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

from kernmill_solver.common.errors import InputError
from tests.solver.readers.helpers import write_to_bytes
from tests.solver.readers.samples import FILES


def test_text_cells_share_one_decimal_separator(read):
    workbook = openpyxl.Workbook()
    for row in (["a", "b", "c"], ["1.234,5", "4.366", 0.5], ["7,25", "12", 1.234]):
        workbook.active.append(row)
    table = read(write_to_bytes(workbook.save))
    assert (table.matrix.tolist(), table.warnings) == ([[1234.5, 4366, 0.5], [7.25, 12, 1.234]], [])


def test_the_largest_sheet_is_read_unless_one_is_named(read):
    workbook = openpyxl.Workbook()
    workbook.active.append(["note"])
    workbook.active.append(["see the next sheet"])
    data = workbook.create_sheet("Data")
    for row in (["Accounts 2024"], [], ["x", "y"], [1.234, "a"], [2, "b"]):
        data.append(row)
    table = read(write_to_bytes(workbook.save))
    assert table.decode_column("x").tolist() == [1.234, 2]
    assert any("'Data'" in warning for warning in table.warnings)
    assert read(write_to_bytes(workbook.save), sheet="Sheet").names == ["note"]
    data["XFD1048576"] = 1
    with pytest.raises(InputError, match="once unpacked"):
        read(write_to_bytes(workbook.save))


@pytest.mark.parametrize("reference", ['r="ZZ999999"', "r = 'zz999999'", 'r=\n"ZZ0999999"'])
def test_distant_cell_is_rejected_in_any_reference_syntax(read, reference):
    source, file = zipfile.ZipFile(io.BytesIO(FILES["xlsx"])), io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name).replace(b'r="C4"', reference.encode()))
    with pytest.raises(InputError, match="once unpacked"):
        read(file.getvalue())


def test_numeric_cells_have_no_thousands_separator(read):
    cells = [*range(1, 13), 1.125, "<1"]
    table = read(write_to_bytes(pd.DataFrame({"x": cells, "y": 1}).to_excel, index=False))
    np.testing.assert_array_equal(table.decode_column("x"), [*cells[:-1], np.nan])


def make_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def test_merged_cells_share_their_value_unless_they_are_a_title(read):
    workbook = make_workbook([["Sales"], ["region", "x"], ["north", 1], [None, 2], ["south", 3]])
    workbook.active.merge_cells("A1:B1")
    workbook.active.merge_cells("A3:A4")
    assert read(write_to_bytes(workbook.save)).get_strings("region") == ["north", "north", "south"]


def test_uncalculated_formula_is_rejected(read):
    workbook = make_workbook([["x", "y"], [1, 2], [2, "=A3*2"]])
    with pytest.raises(InputError, match="Cell B3 has a formula that was never calculated"):
        read(write_to_bytes(workbook.save))


def test_percentages_are_converted_to_the_training_unit(read):
    workbook = make_workbook([[], [None, "rate", "x"], [None, 0.25, 0.25]])
    workbook.active["B3"].number_format = "0.000%"
    workbook.active["C3"].number_format = '0.00"%"'
    for training, expected in (("rate,x\n12%,5%\n", 25), ("rate,x\n0.12,0.05\n", 0.25)):
        table = read(write_to_bytes(workbook.save), schema=read(training).schema)
        assert table.matrix.tolist() == [[expected, 0.25]]
