import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.feature_selection import SelectFromModel

import kernmill
from kernmill.cli import explain
from tests.kernmill.test_cli import TRAIN_COMMAND, run  # noqa: F401
from tests.solver.explain.helpers import assert_close, evaluate_ensemble, make_reviews

STUMPS = {"kernels": [{"type": "stump"}], "C": 1}


def test_client_and_exported_file_explain_identically(client, customers):
    data, new = customers(0).assign(churn=lambda d: d.churn == "yes"), customers(1)
    new["churn"] = new.churn == "yes"
    model = client.train(data, target="churn", **STUMPS)["id"]
    client.export(model, "model.kernmill")
    local, model_field = kernmill.load("model.kernmill"), {"model": model}
    options = {"top": 2, "label": False, "support_vectors": 1}
    for rows in (new, [[3, 41.5, "pro"]]):
        expected = local.explain(rows, **options).records()
        assert client.explain(model, rows, **options)["explanations"] == expected
    assert client.explanations_offered(model)["ensemble"]
    assert client.curves(model, limit=2) == local.curves(limit=2) | model_field
    assert (
        client.curves(model, ["plan"], label=False)
        == local.curves("plan", label=False) | model_field
    )
    assert client.ensemble(model) == local.ensemble() | model_field
    assert client.importances(model) == local.importances() | model_field
    assert client.support_vectors(model, None) == local.support_vectors(None) | model_field
    measured = client.importances(model, client.upload(new)["id"], metric="roc_auc")
    assert measured["items"] == local.importances(new, metric="roc_auc")["items"]
    assert (measured["method"], measured["items"][0]["column"]) == ("permutation", "spend")
    for invalid_option in ({"metric": "nothing"}, {"repeats": 0}):
        with pytest.raises(kernmill.InputError, match=min(invalid_option)):
            local.importances(new, **invalid_option)


@pytest.mark.parametrize(("target", "top"), [("churn", None), ("spend", 1)])
def test_arrays_match_records(client, customers, target, top):
    model, new = client.train(customers(0), target=target, **STUMPS)["id"], customers(1, 9)
    response = client.explain(model, new, top=top)
    records, arrays = response.pop("explanations"), client.explain_arrays(model, new, top=top)
    names, contributions = (
        arrays.pop("names"),
        sparse.csr_array(arrays.pop("contributions")).toarray(),
    )
    assert contributions.tolist() == [
        [r["contributions"].get(n, 0) for n in names] for r in records
    ]
    assert {name: arrays.pop(name) for name in response} == response
    assert {*arrays, "contributions"} == set(records[0])
    for name, values in arrays.items():
        assert values.tolist() == [record[name] for record in records]


def test_words_reach_the_client_and_the_terminal(run, client):  # noqa: F811
    data, kernels = make_reviews(60), [{"type": "gaussian"}]
    model = client.train(data, target="y", kernels=kernels, C=10, scale="robust", evaluate="none")[
        "id"
    ]
    words = [record["words"] for record in client.explain(model, data[:3])["explanations"]]
    assert client.explain_arrays(model, data[:3])["words"].tolist() == words
    assert set(data.review[0].split()) <= set(words[0]["review"])
    data[:1].to_csv("new.csv", index=False)
    output = run(f"explain {model} new.csv --support-vectors 1")
    assert "word in review" in output.stdout and "the empty row" in output.stderr


def test_client_fetches_every_page(client):
    X = sparse.random_array((60, 450), density=0.05, rng=0, format="csr")
    model = client.train(X, np.arange(60) % 2, **STUMPS, evaluate="none")["id"]
    result = client.curves(model)
    assert len({curve["column"] for curve in result["items"]}) == result["total"] == 450
    assert client.curves(model, limit=201)["items"] == result["items"][:201]


@pytest.mark.parametrize("options", ["", "--top 1", "--by kernel"])
def test_csv_lines_sum_to_each_score(run, customers, options):  # noqa: F811
    model = run(f"{TRAIN_COMMAND} --json")["model"]
    customers(1, 5000).to_csv("new.csv", index=False)
    lines = pd.read_csv(io.StringIO(run(f"explain {model} new.csv {options}").stdout))
    response, rows = run(f"predict {model} new.csv --json"), lines.groupby("row", sort=False)
    assert_close(rows.value.sum(), response["scores"])
    assert rows.prediction.first().tolist() == response["predictions"]
    first = run(f"explain {model} new.csv {options} --json")["explanations"][0]
    named = lines[lines.row == 1].dropna(subset="name")
    assert dict(zip(named.name, named.value, strict=True)) == pytest.approx(first["contributions"])


def test_explanation_commands_print_expected_output(run, client, customers):  # noqa: F811
    model = run(f"{TRAIN_COMMAND} --json")["model"]
    output = run(f"explain {model} holdout.csv --support-vectors 2")
    assert re.match(
        r"Row 1: \w+ \(positive is for yes, against no\)\n\(base\).*\nspend ", output.stdout
    )
    assert "influence" in output.stdout
    assert f"{150 - explain._SHOWN_ROWS} more rows" in output.stderr
    assert "JSON" in run(f"explain {model} holdout.csv --support-vectors 2 -o out.csv", 1).stderr
    run(f"explain {model} holdout.csv -o out.csv --top 1 --class no")
    assert set(pd.read_csv("out.csv")["class"]) == {"no"}
    assert re.search(r"contribution.*\ncolumn.*\nspend ", run(f"models importance {model}").stdout)
    held_out = client.upload("holdout.csv")["id"]
    assert "Permutation" in run(f"models importance {model} --dataset {held_out}").stdout
    assert re.search(r"plan +adds\nbasic ", run(f"models curves {model} --column plan").stdout)
    assert run(f"models support-vectors {model} --limit 3").stdout.count("spend=") == 3
    assert run(f"models ensemble {model}").stdout.startswith('"column","feature"')
    scores = run(f"predict {model} holdout.csv --json")["scores"]
    assert_close(evaluate_ensemble(run(f"models ensemble {model} --json"), customers(1)), scores)


def test_estimators_explain_arrays_and_rank_features_for_scikit_learn():
    X = np.random.default_rng(0).normal(size=(200, 5))
    y = np.sin(2 * X[:, 3]) + X[:, 1] ** 2
    additive = kernmill.KernelRegressor("stump", C=1, scale="standard").fit(X, y)
    result = additive.explain(X)
    assert_close(result.base + result.contributions.sum(axis=1), additive.predict(X))
    assert_close(additive.feature_importances_, np.abs(result.contributions).mean(axis=0))
    non_additive = kernmill.KernelClassifier("gaussian", C=10)
    assert not hasattr(non_additive, "feature_importances_")
    assert set(non_additive.fit(X, y > 0.7).feature_importances_.argsort()[-2:]) == {1, 3}
    polynomial = kernmill.KernelRegressor("polynomial", C=0.01).fit(X, y)
    assert not hasattr(polynomial, "feature_importances_")
    assert non_additive.explain(X).predictions.tolist() == non_additive.predict(X).tolist()
    selector = SelectFromModel(
        non_additive.set_params(evaluate="cv", importance=True), max_features=2
    )
    assert selector.fit(X, y > 0.7).get_support(indices=True).tolist() == [1, 3]


def test_documented_examples_run(capsys):
    page = (Path(__file__).parents[2] / "docs" / "explanations.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    assert capsys.readouterr().out.endswith("True\n")
