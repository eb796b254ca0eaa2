import io
import json
import os
import re
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import pandas as pd
import pytest
import yaml
from typer.testing import CliRunner

from kernmill.cli import COMMANDS, cli
from kernmill.cli.report import print_result

ROOT = Path(__file__).parents[2]
STUMP_SPEC = {"kernels": [{"type": "stump"}], "C": 1}
LINEAR_SPEC = {"kernels": [{"type": "linear"}], "C": 1}
TRAIN_COMMAND = "train train.csv --target churn --spec spec.json"


@pytest.fixture
def run(client_environment, customers):
    """Write train.csv, holdout.csv and spec.json, and return a function that runs the CLI."""
    customers(0).to_csv("train.csv", index=False)
    customers(1).to_csv("holdout.csv", index=False)
    Path("spec.json").write_text(json.dumps(STUMP_SPEC))

    def run_command(command_line, code=0, **invoke_options):
        """Assert the exit `code`. Return the parsed output with --json, otherwise the result."""
        result = CliRunner().invoke(
            cli, shlex.split(command_line), catch_exceptions=False, **invoke_options
        )
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in command_line else result

    return run_command


def test_train_then_predict(run, customers):
    result = run(TRAIN_COMMAND)
    assert re.search(r"accuracy +(0\.9\d*|1) \(95%", result.stdout)
    assert "150 rows and 4 columns" in result.stderr
    model = re.search(r"Model +(\S+)", result.stdout)[1]

    response = run(f"predict {model} holdout.csv --json")
    assert (response["predictions"] == customers(1)["churn"]).mean() > 0.9
    piped = run(f"predict {model} -", input=customers(1).assign(note="x").to_csv(index=False))
    assert pd.read_csv(io.StringIO(piped.stdout))["prediction"].tolist() == response["predictions"]
    assert "'note'" in piped.stderr
    run(f"predict {model} holdout.csv -o out.csv")
    assert Path("out.csv").read_text() == piped.stdout


def test_keep_option_copies_input_columns_to_output(run, customers):
    model = run(f"{TRAIN_COMMAND} --json")["model"]
    customers(1, 3).assign(who=["007", "-8", "12345678901234567890"]).to_csv("new.csv", index=False)
    for command, lines_per_row in (("predict", 1), ("explain", 4)):
        result = run(f"{command} {model} new.csv --keep who --keep churn")
        table = pd.read_csv(io.StringIO(result.stdout), dtype=str)[::lines_per_row]
        assert table.iloc[:, :2].equals(
            pd.read_csv("new.csv", dtype=str)[["who", "churn"]].set_index(table.index)
        )
        assert result.stderr == ""
    assert "lacks 'woh'" in run(f"predict {model} new.csv --keep woh", code=1).stderr


def test_train_reuses_dataset_unless_file_or_reading_options_change(run, client, customers):
    def train_and_get_dataset_id(options=""):
        return run(f"{TRAIN_COMMAND} {options} --json")["spec"]["dataset"]

    customers(7).to_csv("train.csv", index=False)
    uploaded_id = run("datasets upload train.csv --json")["id"]
    client.wait(client.submit({"dataset": uploaded_id, "target": "churn", **STUMP_SPEC})["id"])
    first = train_and_get_dataset_id()
    run("train train.csv --target chrun", code=1)
    assert (
        train_and_get_dataset_id("--dry-run") == train_and_get_dataset_id() == first != uploaded_id
    )
    assert client.train("train.csv", target="churn", **STUMP_SPEC)["spec"]["dataset"] == first
    assert train_and_get_dataset_id("--type tenure=category") != first
    client.delete_dataset(first)
    second = train_and_get_dataset_id()
    customers(8).to_csv("train.csv", index=False)
    assert len({first, second, train_and_get_dataset_id()}) == 3


def test_train_uploads_file_if_reused_dataset_is_deleted_before_submit(
    run, client, customers, monkeypatch
):
    def train_and_get_dataset_ids():
        spec = run(f"{TRAIN_COMMAND} --holdout held.csv --json")["spec"]
        return [spec["dataset"], spec["evaluate"]["dataset"]]

    def delete_then_submit(self, spec):
        while ids_to_delete:
            client.delete_dataset(ids_to_delete.pop())
        return submit(self, spec)

    customers(11).to_csv("train.csv", index=False)
    customers(12).to_csv("held.csv", index=False)
    ids_to_delete, submit = train_and_get_dataset_ids(), type(client).submit
    file_hashes = [client.dataset(id)["sha256"] for id in ids_to_delete]
    monkeypatch.setattr(type(client), "submit", delete_then_submit)
    assert [client.dataset(id)["sha256"] for id in train_and_get_dataset_ids()] == file_hashes
    assert not ids_to_delete


def test_dry_run_prints_plan_and_stores_nothing(run, client, customers):
    customers(9).to_csv("train.csv", index=False)
    before = list(client.datasets())
    assert re.search(
        r"task +classification(?s:.*)memory +about", run(f"{TRAIN_COMMAND} --dry-run").stdout
    )
    spec = run(f"{TRAIN_COMMAND} --dry-run --json")["spec"]
    assert list(client.datasets()) == before
    spec["dataset"] = client.upload("train.csv")["id"]
    Path("complete.json").write_text(json.dumps(spec))
    assert run("jobs submit complete.json --dry-run --json")["spec"] == spec
    assert list(client.jobs(dataset=spec["dataset"])) == []


def test_view_and_join_options_define_views(run, customers):
    rows = customers(0).rename_axis("who")
    rows.drop(columns="spend").to_csv("main.csv")
    rows[["spend"]][::-1].to_csv("money.csv")
    alias = f"joined-{uuid.uuid4().hex}"
    views = "--id who --view account=tenure..plan --join money=money.csv --kernel stump"
    run(f"train main.csv --target churn {views} --alias {alias}")
    heading, first, second = run(f"models kernels {alias}").stdout.splitlines()
    assert heading.split() == ["name", "type", "weight", "share", "over_folds"]
    assert first.startswith("stump on money") and second.startswith("stump on account")


def test_model_options_reach_the_spec(run):
    options = "--loss squared --scale robust --target-transform log --centers 20 --device cpu"
    command = f"train train.csv --target spend {options} --kernel laplacian --learn-scales"
    spec = run(f"{command} --dry-run --json")["spec"]
    fields = ("loss", "scale", "target_transform", "centers", "device")
    assert [spec[name] for name in fields] == ["squared", "robust", "log", 20, "cpu"]
    assert spec["kernels"][0]["scales"] == "learned"


def test_default_model_is_printed_with_its_loss_and_column_scales(run):
    Path("spec.json").write_text(json.dumps({"evaluate": "none", "search": {"folds": 2}}))
    stdout = run(f"{TRAIN_COMMAND} --centers 40").stdout
    assert re.search(
        r"fixed weights\) with column scales.*\nLoss +logistic\nSolution +40 centers", stdout
    )
    model = re.search(r"Model +(\S+)", stdout)[1]
    heading, heaviest, *_ = run(f"models kernels {model}").stdout.splitlines()
    assert heaviest[heading.index("largest_scales") :].startswith("spend=")


def test_running_job_is_printed_with_its_remaining_time(capsys):
    progress = {"stage": "fit", "fraction": 0.75, "remaining_seconds": 170.0}
    job = {"id": "job_1", "status": "running", "timings": {}, "error": None, "gate": None}
    print_result(job | {"progress": progress}, None)
    assert "fit, 75%, about 3 min left" in capsys.readouterr().out


def test_holdout_without_promote_selects_holdout_evaluation(run):
    assert run(f"{TRAIN_COMMAND} --holdout holdout.csv --json")["metrics"]["method"] == "holdout"


@pytest.mark.parametrize(
    "command_line",
    [
        "train absent.csv",
        "train train.csv --promote churn",
        "train train.csv --margin 0.1",
        "train train.csv --holdout holdout.csv --min-value 0.9",
        "train train.csv --tag commit",
        "train train.csv --type plan",
        "train train.csv --spec train.csv",
        "train train.csv --view spend",
        "train train.csv --centers many",
        "train train.csv --learn-scales",
        "train train.csv --join more=holdout.csv",
        "train train.csv --alias churn --no-wait",
        "models --limit 3 get churn",
    ],
)
def test_usage_error_exits_with_code_2(run, command_line):
    run(command_line, code=2)


def test_api_error_is_printed_and_exits_with_code_1(run, monkeypatch):
    assert "chrun" in run("train train.csv --target chrun", code=1).stderr
    assert run("models get nothing --json", code=1)["error"]["status"] == 404
    monkeypatch.setenv("KERNMILL_API_KEY", "wrong")
    assert run("models --json", code=1)["error"]["status"] == 401


def test_reading_options_reach_the_server(run):
    Path("ambiguous.csv").write_text("a=b;when;x\n1;01/02/2024;1,234\n2;03/04/2024;5\n")
    assert "date_order" in run("datasets upload ambiguous.csv", code=1).stderr
    dataset = run(
        "datasets upload ambiguous.csv --date-order dmy --decimal , --type a=b=category --json"
    )
    assert [column["type"] for column in dataset["columns"]] == ["category", "date", "number"]


def test_every_resource_can_be_listed_shown_and_deleted(run):
    tag, alias = f"run={uuid.uuid4().hex}", f"a{uuid.uuid4().hex}"
    dataset = run("datasets upload train.csv --json")["id"]
    Path("complete.json").write_text(
        json.dumps(STUMP_SPEC | {"dataset": dataset, "target": "churn"})
    )
    submit = f"jobs submit complete.json --idempotency-key {alias} --no-wait --json"
    job = run(submit)["id"]
    assert run(submit)["id"] == job
    first = run(f"jobs wait {job} --json")["model"]
    assert run(f"jobs cancel {job} --json")["status"] == "succeeded"
    second = run(f"{TRAIN_COMMAND} --tag {tag} --json")["model"]
    assert [model["id"] for model in run(f"models --tag {tag} --json")] == [second]
    assert "stump" in run(f"models kernels {first}").stdout
    assert len(run(f"models out-of-fold {first}").stdout.splitlines()) == 151
    run(f"models export {first} saved.kernmill")
    assert run("models import saved.kernmill --json")["classes"] == ["no", "yes"]
    assert run(f"models export {first} saved.onnx --json")["format"] == "onnx"

    run(f"aliases set {alias} {first} --expected ''")
    run(f"aliases set {alias} {second} --expected {second}", code=1)
    run(f"aliases set {alias} {second}")
    assert run(f"aliases rollback {alias} --json")["model"] == first
    key = run("keys create shop --json")["id"]

    resource_ids = {
        "aliases": alias,
        "keys": key,
        "models": first,
        "jobs": job,
        "datasets": dataset,
    }
    for group, id in resource_ids.items():
        assert id in run(group).stdout
        assert id in run(f"{group} get {id}").stdout
        assert id in run(f"{group} get {id} --json").values()
        run(f"{group} delete {id}")
        assert id not in json.dumps(run(f"{group} list --json"))


def test_class_labels_are_escaped_in_terminal_and_markdown(run, customers):
    frame = customers(0)
    frame["churn"] = frame["churn"].map({"yes": "[bold]\x1b[2Ja|b", "no": "<img src=x> @team"})
    frame.to_csv("train.csv", index=False)
    stdout = run(f"{TRAIN_COMMAND} --summary summary.md").stdout
    assert r"[bold]\x1b[2Ja|b" in stdout
    summary = Path("summary.md").read_text()
    assert r"\<img src=x\>" in summary
    assert r"a\|b" in summary
    assert "@team" not in summary


def test_documented_ci_recipe_scores_promotes_rejects_and_rolls_back(run, client, customers):
    page = (ROOT / "docs" / "ci.md").read_text()
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    steps = {step.get("name"): step for step in workflow["jobs"]["model"]["steps"]}
    alias = f"a{uuid.uuid4().hex}"
    os.symlink(".", "data")
    launch_command = f"{shlex.quote(sys.executable)} -c 'from kernmill.cli import main; main()'"
    git = "git -c user.name=test -c user.email=test@example.com"
    script = f"git init -q && {git} commit -q --allow-empty -m {alias} && git rev-parse HEAD"
    commit = subprocess.check_output(script, shell=True, text=True).strip()
    context = {"${{ github.event.pull_request.head.sha }}": commit}

    def run_script(script, **variables):
        # The server is shared, so use an alias that is unique to this test.
        script = re.sub(r"(promote|rollback|history) churn", rf"\1 {alias}", script)
        shell = ["bash", "-ec", f'kernmill() {{ {launch_command} "$@"; }}\n{script}']
        env = os.environ | {"GITHUB_STEP_SUMMARY": "step.md"} | variables
        return subprocess.run(shell, env=env, stdout=subprocess.PIPE, text=True, check=False)

    def run_step(name, spec=STUMP_SPEC, github_sha=commit):
        Path("spec.json").write_text(json.dumps(spec))
        variables = {key: context[value] for key, value in steps[name].get("env", {}).items()}
        return run_script(steps[name]["run"], GITHUB_SHA=github_sha, **variables).returncode

    promote = {"promote": {"alias": alias, "min_value": 0.1}}
    assert run_step("Score", STUMP_SPEC | promote, github_sha="a-merge-commit") == 0
    assert alias not in [item["name"] for item in client.aliases()]
    assert "150 rows, held out" in Path("summary.md").read_text()

    client.set_alias(alias, client.train(customers(2), target="churn", **LINEAR_SPEC)["id"])
    previous_id = client.train(customers(3), target="churn", **LINEAR_SPEC)["id"]
    client.set_alias(alias, previous_id)
    assert run_step("Promote", STUMP_SPEC | promote) == 0
    promoted_id = client.alias(alias)["model"]
    assert run_step("Promote", LINEAR_SPEC) == 3
    assert client.alias(alias)["model"] == promoted_id != previous_id
    assert re.findall(r"\| Gate \| (\w+)", Path("step.md").read_text()) == ["better", "worse"]

    context["${{ inputs.current_model }}"] = promoted_id
    context["${{ inputs.target_model }}"] = previous_id
    for _ in range(2):
        assert run_step("Roll back") == 0
        assert client.alias(alias)["model"] == previous_id

    lookup = re.search(r"kernmill models list .*", page)[0].replace("1f3a9c2", commit[:7])
    assert run_script(lookup).stdout.count("model_") == 3


def test_min_value_option_decides_first_promotion(run):
    Path("spec.json").write_text(json.dumps(LINEAR_SPEC))
    command = f"{TRAIN_COMMAND} --promote a{uuid.uuid4().hex} --holdout holdout.csv"
    assert "`min_value` requires at least 0.9" in run(f"{command} --min-value 0.9", code=3).stdout
    assert run(f"{command} --min-value 0.2 --json")["gate"]["promoted"]


def test_client_and_help_do_not_import_solver_or_service():
    script = (
        "import sys, kernmill, kernmill.cli; kernmill.Client\n"
        "kernmill.cli.cli(['--help'], standalone_mode=False)\n"
        "print({'numba', 'fastapi', 'numpy', 'kernmill_app', 'kernmill_worker'} & set(sys.modules))"
    )
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True
    )
    assert "predict" in process.stdout
    assert process.stdout.endswith("set()\n"), process.stderr


def test_help_imports_no_command_module_and_every_command_resolves():
    script = (
        "import sys, kernmill.cli\n"
        "kernmill.cli.cli(['--help'], standalone_mode=False)\n"
        "print([m for m in sys.modules if m.startswith(('rich', 'httpx', 'kernmill.cli.'))])"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert stdout.endswith("[]\n")
    for name in COMMANDS:
        assert f"\n  {name} " in stdout
        assert "Options" in CliRunner().invoke(cli, [name, "--help"]).stdout
    assert "Did you mean 'train'" in CliRunner().invoke(cli, ["trian"]).stderr
