import pytest

from kernmill_solver.preprocessing.one_hot import LevelVocabulary

INFREQUENT, UNKNOWN = -1, -2


@pytest.mark.parametrize(
    ("level", "expected_index"),
    [
        ("a", 0),
        ("1.00", 1),
        ("1", 1),  # The numeric value of a frequent level and of an infrequent one.
        ("1.0", INFREQUENT),  # An exact match takes precedence over a numeric one.
        ("b", INFREQUENT),
        ("7", INFREQUENT),
        ("7.00", INFREQUENT),
        ("8", UNKNOWN),
        ("c", UNKNOWN),
    ],
)
def test_levels_match_by_text_and_then_by_numeric_value(level, expected_index):
    vocabulary = LevelVocabulary.from_levels(["a", "1.00"], False, ["b", "1.0", "7.0"])
    assert vocabulary.find_index(level) == expected_index
