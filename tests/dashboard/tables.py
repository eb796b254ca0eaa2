"""Test data whose column names and labels are HTML and shell injection payloads."""

import numpy as np
import pandas as pd

SPEND = '<img src=x onerror="window.hacked=1">'
PLAN = "<b>plan</b> it's $(echo no) `echo no`"
TARGET = "<script>window.hacked=1</script>"
PLANS = ["<i>basic</i>", "</select><u>pro</u>"]
STAYS, LEAVES = "<svg onload=window.hacked=1>", '"><marquee>leaves'
FILE_NAME = "<u>customers&amp;.csv"
INJECTED_ELEMENTS = "main img, body script, b, i, u, svg, marquee"


def make_customers(seed=0, row_count=160):
    """Return a data frame in which extreme values of `SPEND` determine `TARGET`."""
    rng = np.random.default_rng(seed)
    spend = rng.uniform(0, 100, row_count).round(2)
    return pd.DataFrame(
        {
            SPEND: spend,
            PLAN: rng.choice(PLANS, row_count),
            "__proto__": rng.normal(size=row_count).round(3),
            "elements": np.where(
                rng.random(row_count) < 0.1, np.nan, rng.integers(0, 4, row_count)
            ),
            "joined": np.datetime64("2024-01-01") + rng.integers(0, 300, row_count),
            "paperless": rng.random(row_count) < 0.5,
            TARGET: np.where(abs(spend - 50) < 25, STAYS, LEAVES),
        }
    )


def to_csv_bytes(table):
    return table.to_csv(index=False).encode()
