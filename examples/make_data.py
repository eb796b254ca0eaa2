"""Write synthetic example data to the current directory: python make_data.py NAME..."""

import sys
from pathlib import Path

import numpy as np

# The column count and the synthetic signal strength of each mfeat view.
VIEWS = ((76, 0.45), (216, 0.2), (64, 0.25), (240, 0.15), (47, 0.0), (6, 0.0))


def generate_customers(row_count: int, seed: int) -> list[tuple[int, float, str, bool]]:
    """Return (tenure, spend, plan, churned) rows. Low tenure or extreme spend causes churn."""
    rng = np.random.default_rng(seed)
    tenure, spend = rng.integers(1, 60, row_count), rng.uniform(5, 100, row_count).round(2)
    plan = rng.choice(["basic", "pro"], row_count)
    risk = np.abs(spend - 50) / 6 - 4 + 3 * (tenure < 8) + rng.normal(0, 0.6, row_count)
    return list(zip(tenure, spend, plan, risk > 0, strict=True))


def build_clean_csv(row_count: int, seed: int) -> bytes:
    lines = [
        f"{tenure},{spend},{plan},{'yes' if churned else 'no'}\n"
        for tenure, spend, plan, churned in generate_customers(row_count, seed)
    ]
    return "".join(["tenure,spend,plan,churn\n", *lines]).encode()


def build_messy_csv() -> bytes:
    """Build a German spreadsheet export: title, decimal commas, units, missing values, total."""
    lines = ["Kundenliste 2024;;;;;;", ";;;;;;", "Nr;Monate;Umsatz;Tarif;PLZ;Zuletzt;gekündigt"]
    for number, (tenure, spend, plan, churned) in enumerate(generate_customers(400, 0), 1):
        amount = f"{spend:.2f} €".replace(".", ",") if number % 23 else "N/A"
        postal_code = ("01067", "04109", "80331")[number % 3]
        day = f"{1 + number % 28:02}.06.2024"
        lines.append(
            f"{number};{tenure};{amount};{plan};{postal_code};{day};{'ja' if churned else 'nein'}"
        )
    return "\r\n".join([*lines, "Summe;;;;;;", ""]).encode("cp1252")


def build_digits_libsvm() -> bytes:
    """Build mfeat-shaped data with only three classes, so that training is fast."""
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(3), 25)
    signal = np.hstack([strength * rng.normal(size=(3, width)) for width, strength in VIEWS])
    rows = signal[labels] + rng.normal(size=(len(labels), signal.shape[1]))
    cells = (" ".join(f"{j}:{value:.3f}" for j, value in enumerate(row, 1)) for row in rows)
    return "".join(f"{label} {row}\n" for label, row in zip(labels, cells, strict=True)).encode()


def build_payments_csv(first_day: str, day_count: int, is_recent: bool = False) -> bytes:
    """Build a card processor's export of 8 payments a day, about 6% of which are fraud.

    Recent payments have no outcome yet, and half of them come through a new channel.
    """
    days = np.repeat(np.datetime64(first_day) + np.arange(day_count), 8)
    first_id, row_count = 8 * int(days[0].astype(int)), len(days)
    rng = np.random.default_rng(first_id)
    is_fraud = rng.random(row_count) < 0.06
    amounts = rng.lognormal(3.5 + 1.6 * is_fraud, 0.8)
    ages = rng.exponential(np.where(is_fraud, 40, 700)).astype(int).astype(str)
    ages[rng.random(row_count) < 0.03] = "N/A"
    channels = np.where(rng.random(row_count) < 0.4 + 0.5 * is_fraud, "online", "store")
    channels[is_recent & (rng.random(row_count) < 0.5)] = "wallet"
    columns = {
        "payment": [f"P{first_id + row}" for row in range(row_count)],
        "date": days.astype(str),
        "amount": [f'"${amount:,.2f}"' for amount in amounts],
        "account_days": ages,
        "channel": channels,
    }
    if not is_recent:
        columns["outcome"] = np.where(is_fraud, "fraud", "legit")
    rows = [columns, *zip(*columns.values(), strict=True)]
    return "".join(",".join(row) + "\n" for row in rows).encode()


FILE_BUILDERS = {
    "kunden.csv": build_messy_csv,
    "digits.libsvm": build_digits_libsvm,
    "january.csv": lambda: build_clean_csv(120, 1),
    "february.csv": lambda: build_clean_csv(300, 2),
    "holdout.csv": lambda: build_clean_csv(300, 3),
    "payments.csv": lambda: build_payments_csv("2024-03-01", 92),
    "june.csv": lambda: build_payments_csv("2024-06-01", 30),
    "july.csv": lambda: build_payments_csv("2024-07-01", 31, is_recent=True),
}

if __name__ == "__main__":
    for name in sys.argv[1:]:
        Path(name).write_bytes(FILE_BUILDERS[name]())
