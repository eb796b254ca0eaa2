// A model's lineage, solver result and downloads.

import { downloadFile } from "../../lib/api.js";
import { encodePath, h } from "../../lib/dom.js";
import { formatBytes, formatDateTime, formatName, formatNumber } from "../../lib/format.js";
import { hasRole } from "../../lib/session.js";
import { buildBadge, buildCard, buildDescriptionList } from "../../ui/blocks.js";
import { buildButton, buildCopyableText } from "../../ui/controls.js";
import { buildLeaderboard } from "../../ui/leaderboard.js";
import { buildDatasetLink, buildShortId } from "../../ui/links.js";

function buildDownloadButtons({ id, metrics }) {
  const buildDownloadButton = (text, route, format, suffix) =>
    buildButton(
      text,
      () => downloadFile(encodePath`models/${id}/${route}`, id + suffix, { query: { format } }),
      {
        icon: "download",
      },
    );
  return h(
    "div.actions",
    buildDownloadButton("Model file", "export", "kernmill", ".kernmill"),
    buildDownloadButton("ONNX", "export", "onnx", ".onnx"),
    metrics && buildDownloadButton("Held-out predictions", "out-of-fold", "csv", "-held-out.csv"),
  );
}

function buildLineageCard(model) {
  const { id, job, lineage, size } = model;
  const tags = Object.entries(lineage.tags).map(([name, value]) => h("div", `${name} = ${value}`));
  const rows = [
    ["Model", h("span.id", id)],
    [
      "Job",
      job
        ? h("a", { href: hasRole("train") && encodePath`#/jobs/${job}` }, buildShortId(job))
        : "None: it was imported",
    ],
    ["Dataset", buildDatasetLink(lineage.dataset)],
    ["Its SHA-256", lineage.sha256 && h("span.id", lineage.sha256)],
    ["Tags", tags.length ? tags : null],
    ["Created", formatDateTime(model.created_at)],
    ["Kernmill", lineage.version],
    ["File size", formatBytes(size)],
  ];
  return buildCard(
    "Lineage",
    {},
    buildDescriptionList(rows),
    hasRole("train") && buildDownloadButtons(model),
  );
}

function buildSolutionCard(model) {
  const { solution, spec, n_kernels } = model;
  const formatOptional = (value) => (value == null ? null : formatNumber(value));
  const offset = spec.target_offset ? ` + ${formatNumber(spec.target_offset)}` : "";
  const rows = [
    [
      "Fit",
      solution.converged ? buildBadge("Converged", "good") : buildBadge("Not converged", "warning"),
    ],
    ["Relative duality gap", formatNumber(solution.duality_gap)],
    ["Dual objective", formatNumber(solution.objective)],
    ["Support vectors", formatNumber(solution.support_vectors)],
    ["Nyström centers", Number.isInteger(solution.centers) ? formatNumber(solution.centers) : null],
    ["Device", solution.device && formatName(solution.device)],
    ["Loss", spec.loss && formatName(spec.loss)],
    ["Fitted to", spec.target_transform === "log" ? `log(${spec.target}${offset})` : null],
    ...["C", "epsilon", "nu"].map((name) => [name, formatOptional(spec[name])]),
    ["p", n_kernels > 1 && !spec.kernels[0].weight ? formatNumber(spec.p) : null],
    // A model that an earlier release stored has only `threshold`, which refers to its second class.
    [
      "Positive class",
      model.classes?.length === 2 ? `${model.positive_class ?? model.classes[1]}` : null,
    ],
    ["Decision threshold", formatOptional(model.decision_threshold ?? model.threshold)],
    ["Time column", spec.time || null],
    ["Seed", spec.seed],
  ];
  return buildCard("Solution", {}, buildDescriptionList(rows));
}

/** Formats one field a line. The kernels come last and one a line, as their `scales` are long. */
function formatSpec({ kernels, ...fields }) {
  const lines = Object.entries(fields).map(
    ([name, value]) => `  "${name}": ${JSON.stringify(value)},\n`,
  );
  const kernelLines = kernels.map((kernel) => `    ${JSON.stringify(kernel)}`);
  return `{\n${lines.join("")}  "kernels": [\n${kernelLines.join(",\n")}\n  ]\n}`;
}

export function buildDetailsTab(model) {
  const description = "Every default is filled in, so posting it as a job gives the same model.";
  return [
    h("div.grid", buildLineageCard(model), buildSolutionCard(model)),
    buildLeaderboard(model.leaderboard),
    buildCard("Job spec", { description }, buildCopyableText(formatSpec(model.spec), "Job spec")),
  ];
}
