"""Measure the coverage of the default job's prediction intervals on held-out rows.

    python -m benchmarks.intervals DIRECTORY [--only NAME ...] [--coverage 0.9]

DIRECTORY is that of benchmarks.accuracy. The output is Markdown, in percent.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.accuracy import SuiteTable, read_suite
from benchmarks.papers import print_header, print_row
from kernmill_solver.pipeline.train import train_model
from kernmill_solver.readers import read_table
from kernmill_solver.spec import parse_spec


def measure_coverage(table: SuiteTable, coverage: float) -> list[str]:
    """Return the cells for all test rows, each fifth by predicted value, and the width ratio."""
    data = read_table(table.train_path, name=table.train_path.name)
    spec = {"dataset": "train", "target": table.target, "task": "regression", "evaluate": "none"}
    model = train_model(parse_spec(spec), lambda _: data)
    test = read_table(table.test_path, name=table.test_path.name, schema=model.schema)
    y_true, y_pred = test.get_column(table.target), model.predict(test).predictions
    lower, upper = model.compute_intervals(y_pred, coverage).T
    is_covered = (lower <= y_true) & (y_true <= upper)
    fifths = np.array_split(np.argsort(y_pred, kind="stable"), 5)
    widths = [np.mean(upper[rows] - lower[rows]) for rows in fifths]
    rates = [is_covered.mean(), *(is_covered[rows].mean() for rows in fifths)]
    return [*(f"{100 * rate:.1f}" for rate in rates), f"{max(widths) / min(widths):.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME")
    parser.add_argument("--coverage", type=float, default=0.9)
    arguments = parser.parse_args()
    fifth_names = ["Lowest fifth", "2nd", "3rd", "4th", "Highest"]
    print_header(["Table", "All rows", *fifth_names, "Widest fifth ÷ narrowest"])
    for table in read_suite(arguments.directory):
        is_default = table.task == "regression" and not table.name.endswith("-large")
        if table.name in arguments.only if arguments.only else is_default:
            print_row([table.name, *measure_coverage(table, arguments.coverage)])


if __name__ == "__main__":
    main()
