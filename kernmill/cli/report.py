"""The summary of a job and its model, as a terminal table or as Markdown."""

import re

from kernmill.cli import output
from kernmill.cli.output import format_value
from kernmill.client.transport import Document

SummaryRows = list[tuple[str, str]]

_METHOD_LABELS = {
    "cv": "cross-validated",
    "nested_cv": "nested cross-validation",
    "holdout": "held out",
}


def print_result(job: Document | None, model: Document | None) -> None:
    output.print_table(None, _build_summary_rows(job, model))
    output.print_warnings(_collect_warnings(job, model))


def render_markdown(job: Document, model: Document | None) -> str:
    lines = [f"### Kernmill: {_escape_markdown(_format_headline(job))}", "", "| | |", "|---|---|"]
    lines += [
        f"| {_escape_markdown(name)} | {_escape_markdown(value)} |"
        for name, value in _build_summary_rows(job, model)
    ]
    if warnings := _collect_warnings(job, model):
        lines += ["", "**Warnings**", ""]
        lines += [f"- {_escape_markdown(warning)}" for warning in warnings]
    return "\n".join(lines) + "\n\n"


def _escape_markdown(text: str) -> str:
    """Escape `text` so that it cannot render as a link, image, HTML or mention."""
    text = re.sub(r"([\\`*_\[\]<>|~&#$!])", r"\\\1", format_value(text))
    return re.sub(r"(@|#|:(?=//)|www(?=\.))", "\\1\u2060", text)


def _format_headline(job: Document) -> str:
    if gate := job["gate"]:
        return f"{'promoted' if gate['promoted'] else 'not promoted'} to {gate['alias']}"
    return "trained" if job["status"] == "succeeded" else f"job {job['status']}"


def _collect_warnings(job: Document | None, model: Document | None) -> list[str]:
    gate = job["gate"] if job else None
    return [*(model or {}).get("warnings", []), *(gate or {}).get("warnings", [])]


def _build_summary_rows(job: Document | None, model: Document | None) -> SummaryRows:
    rows = _build_gate_rows(job["gate"]) if job and job["gate"] else []
    rows += _build_model_rows(model) if model else []
    if job:
        seconds = job["timings"].get("total")
        duration = "" if seconds is None else f" in {seconds:.1f} s"
        rows.append(("Job", f"{job['id']}, {job['status']}{duration}"))
        if job["status"] == "running":
            progress = job["progress"]
            remaining = output.format_remaining_time(progress.get("remaining_seconds"))
            parts = [progress["stage"], f"{progress['fraction']:.0%}", remaining]
            rows.append(("Progress", ", ".join(filter(None, parts))))
        if job["error"]:
            rows.append(("Error", job["error"]["detail"]))
    return rows


def _build_model_rows(model: Document) -> SummaryRows:
    spec = model["spec"]
    task = model["task"] + (f" of {spec['target']}" if spec.get("target") else "")
    rows = [
        ("Model", model["id"]),
        ("Task", task + (f": {format_value(model['classes'])}" if model["classes"] else "")),
    ]
    if model.get("positive_class") is not None:
        rows.append(("Positive class", _format_decision(model)))
    rows.append(("Kernel", _format_kernels(spec, model["n_kernels"])))
    if spec.get("loss"):
        rows.append(("Loss", _format_loss(spec)))
    rows.append(("Solution", _format_solution(model["solution"])))
    if metrics := model["metrics"]:
        rows += _build_score_rows(metrics)
    if tags := model["lineage"]["tags"]:
        rows.append(("Tags", format_value(tags)))
    return rows


def _format_kernels(spec: Document, n_kernels: int) -> str:
    kernels = spec["kernels"]
    text = format_value(list(dict.fromkeys(kernel["type"] for kernel in kernels)))
    if n_kernels > 1:
        weights = "fixed weights" if kernels[0].get("weight") else f"p = {format_value(spec['p'])}"
        text += f" ({n_kernels:,} kernels, {weights})"
    if any(kernel.get("scales") for kernel in kernels):
        text += " with column scales"
    return text + (f", C = {format_value(spec['C'])}" if spec.get("C") else "")


def _format_decision(model: Document) -> str:
    text, threshold = format_value(model["positive_class"]), model["decision_threshold"]
    if threshold is not None:
        text += f", predicted above a probability of {format_value(threshold)}"
    rule = model["spec"]["decision_threshold"]
    return text + (f" ({format_value(rule)})" if isinstance(rule, dict) else "")


def _format_loss(spec: Document) -> str:
    if spec["target_transform"] != "log":
        return spec["loss"]
    offset = f" + {format_value(spec['target_offset'])}" if spec["target_offset"] else ""
    return f"{spec['loss']}, on log({spec['target']}{offset})"


def _format_solution(solution: Document) -> str:
    basis = "support vectors" if solution.get("centers", "all") == "all" else "centers"
    gap = format_value(solution["duality_gap"])
    convergence = "" if solution["converged"] else ", NOT converged"
    device = ", on the GPU" if solution.get("device") == "cuda" else ""
    return f"{solution['support_vectors']:,} {basis}, gap {gap}{convergence}{device}"


def _build_score_rows(metrics: Document) -> SummaryRows:
    method = _METHOD_LABELS.get(metrics["method"], metrics["method"])
    if metrics.get("time"):
        method = f"{method}, forwards by {metrics['time']}"
    rows = [("Scored", f"{metrics['rows']:,} rows, {method}")]
    scores = metrics["scores"]
    for name in sorted(scores, key=lambda name: name != metrics["metric"]):
        rows.append((name, format_estimate(scores[name]["value"], scores[name]["interval"])))
    comparisons = metrics.get("comparisons") or {}
    if baseline := metrics.get("baseline"):
        comparisons = {baseline["name"]: baseline} | comparisons
    for name, comparison in comparisons.items():
        value = format_value(comparison["value"])
        result = f"{comparison['verdict']} (its {metrics['metric']} is {value})"
        rows.append((f"Against {name.replace('_', ' ')}", result))
    return rows


def _build_gate_rows(gate: Document) -> SummaryRows:
    rows = [("Gate", gate["verdict"])]
    if gate.get("new") is not None:
        rows.append(
            (f"Holdout {gate['metric']}", f"{format_value(gate['new'])} on {gate['rows']:,} rows")
        )
    for name, score in (gate.get("scores") or {}).items():
        if name != gate["metric"]:
            rows.append((f"Holdout {name}", format_estimate(score["value"], score["interval"])))
    if gate.get("detectable_margin"):
        margin = format_value(gate["detectable_margin"])
        rows.append(
            ("Detectable margin", f"{margin} in {gate['metric']}, on a holdout of this size")
        )
    if gate.get("excluded_rows"):
        rows.append(("Leaked rows excluded", f"{gate['excluded_rows']:,}"))
    if gate["difference"] is not None:
        gain = format_estimate(gate["difference"], gate["interval"])
        rows.append((f"Gain in {gate['metric']}", f"{gain} over {gate['current_model']}"))
    outcome = "now serves this model" if gate["promoted"] else f"did not move. {gate['reason']}"
    return [*rows, ("Alias", f"{gate['alias']} {outcome}")]


def format_estimate(value: float | None, interval: list[float] | None) -> str:
    if not interval:
        return format_value(value)
    lower, upper = map(format_value, interval)
    return f"{format_value(value)} (95%: {lower} to {upper})"
