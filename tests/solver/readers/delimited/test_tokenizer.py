import csv
import io
import random

import pytest

from kernmill_solver.common.errors import InputError
from kernmill_solver.readers.delimited.dialect import Dialect, split_sample
from kernmill_solver.readers.delimited.tokenizer import tokenize_blocks


def tokenize_text(text, dialect, lines_per_block):
    lines = io.StringIO(text, newline="").readlines()
    starts = range(0, len(lines), lines_per_block)
    blocks = tokenize_blocks(("".join(lines[i : i + lines_per_block]) for i in starts), dialect)
    return [record for block in blocks for record in block.iter_records()]


@pytest.mark.parametrize("lines_per_block", [1, 100])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_csv_writer_output_round_trips(quoting, line_ending, lines_per_block):
    rng = random.Random(0)
    alphabet = ["a", "é", " ", ",", '"', '"', line_ending]
    rows = [
        ["".join(rng.choices(alphabet, k=rng.randrange(5))) for _ in range(rng.randrange(4))]
        + ["z"]
        for _ in range(150)
    ]
    file = io.StringIO(newline="")
    csv.writer(file, quoting=quoting, lineterminator=line_ending).writerows(rows)
    records = tokenize_text(file.getvalue(), Dialect(), lines_per_block)
    assert [record.cells for record in records] == rows
    line_count = sum(1 + "".join(row).count(line_ending) for row in rows[:-1])
    assert records[-1].line_number == line_count + 1


@pytest.mark.parametrize("dialect", [Dialect(), Dialect(" "), Dialect("\t", "'")])
def test_arbitrary_text_matches_csv_reader(dialect):
    """Padding is ignored, because only the tokenizer removes it after a closing quote."""

    def remove_padding(records):
        return [(number, ["".join(cell.split()) for cell in cells]) for number, cells in records]

    rng = random.Random(0)
    alphabet = ["a", "b", " ", dialect.delimiter, dialect.quote, dialect.quote, "\n", "\r\n"]
    accepted_count = 0
    for _ in range(500):
        text = "".join(rng.choices(alphabet, k=rng.randrange(1, 14)))
        try:
            records = tokenize_text(text, dialect, rng.choice([1, 100]))
        except InputError:
            continue
        accepted_count += 1
        expected = split_sample(io.StringIO(text, newline=""), dialect)
        assert remove_padding(records) == remove_padding(expected), repr(text)
    assert accepted_count > 250


def test_padding_outside_quotes_is_removed():
    (record,) = tokenize_text('  " a "  , "",5" disk, b \n', Dialect(), 1)
    assert record.cells == [" a ", "", '5" disk', " b "]


@pytest.mark.parametrize("lines_per_block", [1, 100])
@pytest.mark.parametrize("last_line", ["c,d", 'c,"d"'])
def test_unclosed_quote_is_located(last_line, lines_per_block):
    with pytest.raises(InputError, match="Line 3: a quote is not closed"):
        tokenize_text(f'a,"two\nlines"\nb,"open\n{last_line}\n', Dialect(), lines_per_block)
