"""Runs the code examples in the documentation, and checks its links."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kernmill
from kernmill_solver.spec import parse_spec

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("[de]*/*.md"))]
# Installation, server and benchmark commands. Other tests and the benchmarks cover them.
SKIPPED_COMMANDS = re.compile(
    r"(?m)^(make|docker|printf|pip|python|.*kernmill (serve|worker))\b.*\n"
)
# Other test modules run these pages' Python examples and check their results.
SEPARATELY_TESTED_PAGES = ("python.md", "explanations.md")
FAST_SPEC = {"kernels": [{"type": "stump"}], "C": 1}
X = np.random.default_rng(0).normal(size=(40, 3))
Y = (X[:, 0] > 0).astype(int)


def find_code_blocks(language, predicate=lambda page, text: True):
    return [
        pytest.param(text, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, text in enumerate(re.findall(f"(?s)```{language}\n(.*?)```", page.read_text()))
        if predicate(page, text)
    ]


@pytest.fixture(scope="module")
def placeholder_values(server, customers):
    """Map each placeholder in the documentation to a real id or address."""
    with kernmill.Client(server.url, server.key) as client:
        model = client.train(customers(0, 60), target="churn", **FAST_SPEC)
        client.set_alias("sensors", client.train(X, Y, **FAST_SPEC)["id"])
    ids = {"ds_…": model["spec"]["dataset"], "job_…": model["job"], "model_…": model["id"]}
    return ids | {"MODEL_ID": model["id"], "127.0.0.1:8000": server.url.partition("//")[2]}


@pytest.fixture
def substitute_placeholders(placeholder_values, server, client, customers):
    """Create the files and aliases that examples assume, and return a substitution function."""
    os.mkdir("data")
    for seed, name in enumerate(["customers.csv", "new.csv", "data/train.csv", "data/holdout.csv"]):
        customers(seed, 60).to_csv(name, index=False)
    customers(0).to_parquet("customers.parquet")
    Path("shops.csv").write_text("zip,sales\n10001,5\n94110,7\n")
    Path("kunden.csv").write_text("plz;umsatz\n80331;1,250\n50667;3,500\n")
    os.symlink(server.data_dir, "kernmill-data")
    for alias in ("churn", "live"):
        client.set_alias(alias, placeholder_values["MODEL_ID"])
    for format in ("kernmill", "onnx"):
        client.export("churn", f"churn.{format}", format)
    return lambda text: re.sub(
        "|".join(placeholder_values), lambda match: placeholder_values[match[0]], text
    )


@pytest.mark.parametrize(
    "script", find_code_blocks("sh", lambda _, text: SKIPPED_COMMANDS.sub("", text).strip())
)
def test_shell_example_succeeds(script, substitute_placeholders, server):
    # Exit code 3 means that the gate rejected the model, which is not a failure.
    prelude = f"""
        kernmill() {{ {shlex.quote(sys.executable)} -m kernmill "$@" || [ $? -eq 3 ]; }}
        curl() {{ command curl --silent --show-error --fail-with-body "$@"; }}
    """
    auth = f"Authorization: Bearer {server.key}"
    env = {"URL": server.url, "OTHER_URL": server.url, "AUTH": auth, "OTHER_AUTH": auth}
    script = substitute_placeholders(SKIPPED_COMMANDS.sub("", script)).replace(".venv/bin/", "")
    shell, env = ["bash", "-euc", prelude + script], os.environ | env
    process = subprocess.run(shell, env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    "code", find_code_blocks("python", lambda p, _: p.name not in SEPARATELY_TESTED_PAGES)
)
def test_python_example_runs(code, substitute_placeholders, server):
    exec(substitute_placeholders(code), {"X": X, "y": Y, "key": server.key})


@pytest.mark.parametrize("text", find_code_blocks("json"))
def test_json_example_parses_and_spec_is_valid(text):
    document = json.loads(text)
    if {"target", "kernels"} & set(document) and "spec" not in document:
        parse_spec({"dataset": "any"} | document)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in {
                re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles
            }, path
