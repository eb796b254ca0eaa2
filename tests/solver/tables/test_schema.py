import json

import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.tables import ColumnType, Schema

STORED = {
    "names": ["weight", "day", "y"],
    "styles": {
        "weight": {
            "type": "number",
            "is_id": False,
            "unit": "kg",
            "date_order": None,
            "keeps_na": False,
            "markers": ["<1"],
        },
        "day": {
            "type": "date",
            "is_id": True,
            "unit": "",
            "date_order": "dmy",
            "keeps_na": True,
            "markers": [],
        },
    },
    "format": "csv",
    "has_header": False,
    "decimal": ",",
    "target": "y",
    "optional": ["day", "y"],
}


def test_stored_keys_are_pinned():
    column_types = {
        "weight": ColumnType(unit="kg", na_values=("<1",)),
        "day": ColumnType("date", is_id=True, date_order="dmy", keeps_na=True),
    }
    schema = Schema(["weight", "day", "y"], column_types, "csv", has_header=False, decimal=",")
    schema = schema.to_prediction_schema("y", ["weight"])
    assert json.dumps(schema.to_json()) == json.dumps(STORED)
    assert vars(Schema.from_json(STORED, validate=False)) == vars(schema)


@pytest.mark.parametrize(
    "corruption",
    [
        {"names": ["weight", "day", "y", "y"]},
        {"target": "absent"},
        {"optional": ["absent"]},
        {"styles": {"day": STORED["styles"]["day"] | {"type": "unknown"}}},
        {"styles": {"day": {}}},
    ],
)
def test_corrupt_schema_is_rejected(corruption):
    assert Schema.from_json(STORED).target == "y"
    with pytest.raises(InputError, match="corrupt"):
        Schema.from_json(STORED | corruption)
