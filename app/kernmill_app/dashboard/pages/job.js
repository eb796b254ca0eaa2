// One job, with live updates of its stage, duality gap, leaderboard and result.

import { getJson, postJson, requestJson, streamEvents } from "../lib/api.js";
import { formatCurlCommand } from "../lib/curl.js";
import { encodePath, h, navigate, setChildren, sleep } from "../lib/dom.js";
import {
  formatCount,
  formatDuration,
  formatInterval,
  formatMetricName,
  formatName,
  formatNumber,
  formatRemainingTime,
  formatScaledKernels,
  formatScore,
  formatSigned,
  formatTitle,
} from "../lib/format.js";
import {
  buildAsyncView,
  buildCard,
  buildDescriptionList,
  buildDisclosure,
  buildIcon,
  buildNotice,
  buildPageHeader,
  buildStatusBadge,
  buildTimestamp,
  buildWarnings,
  renderInlineCode,
} from "../ui/blocks.js";
import {
  buildAxis,
  buildBoundedAxis,
  buildLineDataset,
  buildPlot,
  buildReferenceLine,
} from "../ui/chart.js";
import { buildButton, buildCopyableText } from "../ui/controls.js";
import { buildDeleteButton } from "../ui/dialog.js";
import { buildLeaderboard } from "../ui/leaderboard.js";
import { buildDatasetLink, buildModelLink, buildShortId } from "../ui/links.js";
import { buildSummaryStats } from "./model/performance.js";

const RETRY_SECONDS = 2;
const DEFAULT_TOLERANCE = 1e-4;
const STAGES = new Map([
  ["prepare", "Prepare"],
  ["search", "Search"],
  ["calibrate", "Calibrate"],
  ["fit", "Fit"],
  ["evaluate", "Evaluate"],
]);

const isActive = (job) => ["queued", "running"].includes(job.status);

function buildStageList(current) {
  const currentIndex = [...STAGES.keys()].indexOf(current);
  const buildItem = (text, index) =>
    h(
      "li",
      { ariaCurrent: index === currentIndex && "step" },
      index < currentIndex && buildIcon("check"),
      text,
    );
  return h("ol.stages", [...STAGES.values()].map(buildItem));
}

function buildProgressCard({ kind, status, progress, attempts, warning }) {
  const queued = status === "queued";
  const paused = progress.stage === "paused" && "Paused, to let other jobs by";
  const retryNote = !paused && attempts > (queued ? 0 : 1) && "An earlier attempt was interrupted.";
  const seconds = progress.remaining_seconds;
  const actions =
    !queued &&
    h(
      "span.number",
      seconds != null && h("span.muted", `${formatRemainingTime(seconds)} · `),
      h("strong", `${Math.floor(100 * progress.fraction)}%`),
    );
  const bar = h("progress", { value: progress.fraction, ariaLabel: "Progress" });
  return buildCard(
    paused || (queued ? "Waiting for a worker" : formatName(kind)),
    { description: retryNote, actions },
    warning && buildNotice("warning", renderInlineCode(warning)),
    bar,
    kind === "training" && buildStageList(progress.stage),
  );
}

function buildGateCard(gate) {
  const alias = h("a", { href: encodePath`#/aliases/${gate.alias}` }, gate.alias);
  const outcome = gate.promoted
    ? buildNotice("good", alias, " was moved to this model.")
    : buildNotice("warning", alias, " was not moved. ", renderInlineCode(gate.reason));
  const difference =
    gate.interval &&
    `${formatSigned(gate.difference)} (${formatInterval(gate.interval, formatSigned)})`;
  const metricName = gate.metric && formatMetricName(gate.metric, gate.positive_class);
  const scoreRows = Object.entries(gate.scores ?? {}).map(([name, { value, interval }]) => [
    formatMetricName(name, gate.positive_class),
    `${formatScore(value)} (${formatInterval(interval)})`,
  ]);
  const details = buildDescriptionList([
    ["Verdict", buildStatusBadge(gate.verdict)],
    ["Metric", metricName && `${metricName}, on ${formatCount(gate.rows, "row")}`],
    ["Leaked rows excluded", gate.excluded_rows ? formatCount(gate.excluded_rows, "row") : null],
    ["Required value", gate.min_value == null ? null : formatScore(gate.min_value)],
    ["This model", gate.new == null ? null : formatScore(gate.new)],
    [
      "Compared with",
      gate.current_model && [buildModelLink(gate.current_model), ` ${formatScore(gate.current)}`],
    ],
    ["Lead, with 95% interval", difference],
    ["Smallest detectable lead", gate.detectable_margin && formatScore(gate.detectable_margin)],
    ...scoreRows,
  ]);
  return buildCard("Promotion gate", {}, outcome, buildWarnings(gate.warnings), details);
}

async function loadResult(id) {
  const model = await getJson(encodePath`models/${id}`).catch((error) =>
    error.status === 404 ? null : Promise.reject(error),
  );
  if (!model) return buildNotice("info", "This job's model has been deleted.");
  return [buildSummaryStats(model), buildWarnings(model.warnings)];
}

function buildOutcome(job) {
  if (isActive(job)) return buildProgressCard(job);
  if (job.status === "cancelled")
    return buildNotice("info", "This job was cancelled, and made no model.");
  if (job.error)
    return buildNotice(
      "bad",
      h("strong", formatName(job.error.code)),
      h("p", renderInlineCode(job.error.detail)),
    );
  if (job.result)
    return buildCard("Result", {}, buildCopyableText(JSON.stringify(job.result), "The result"));
  return [job.gate && buildGateCard(job.gate), buildAsyncView(loadResult, job.model)];
}

function buildGapCard(job) {
  const [spec, trace] = [job.spec, job.progress.convergence];
  const description = "How far the final fit may still be from the optimum.";
  if (!trace.length) {
    return (
      job.kind === "training" &&
      isActive(job) &&
      buildCard("Duality gap", { description }, h("p.unused", "The final fit is still to come"))
    );
  }
  const tolerance = spec.tolerance ?? DEFAULT_TOLERANCE;
  // Clamp the gap, because it can be exactly 0 and the axis is logarithmic.
  const data = trace.map(([x, gap]) => ({
    x,
    y: Math.max(gap, tolerance / 100),
    tooltipText: `${formatNumber(gap)} after ${formatDuration(x)}`,
  }));
  const logGaps = [tolerance, ...data.map(({ y }) => y)].map(Math.log10);
  const [low, high] = [Math.floor(Math.min(...logGaps) - 0.1), Math.ceil(Math.max(...logGaps))];
  const decades = Array.from({ length: high - low + 1 }, (_, step) => ({
    value: +`1e${low + step}`,
  }));
  const y = buildAxis("Relative gap", {
    type: "logarithmic",
    min: decades[0].value,
    max: decades.at(-1).value,
    afterBuildTicks: (scale) => (scale.ticks = decades),
    ticks: { maxTicksLimit: 9 },
  });
  const end = trace.at(-1)[0];
  const format =
    end < 1
      ? (seconds) => `${formatNumber(1000 * seconds)} ms`
      : (seconds) => `${formatNumber(seconds)} s`;
  const datasets = [
    buildLineDataset(data, "first", { pointRadius: data.length > 30 ? 0 : 2.5 }),
    buildReferenceLine([0, 1.05 * end], [tolerance, tolerance]),
  ];
  const actions = h("strong.number", formatNumber(trace.at(-1)[1]));
  return buildCard(
    "Duality gap",
    { description, actions },
    buildPlot(description, datasets, {
      x: buildBoundedAxis("Time in the fit", [0, 1.05 * end], { format }),
      y,
    }),
  );
}

function buildDetailsCard({ id, kind, spec, timings, submitted_by }) {
  const times = ["queued", "load", "train", "gate", "total"].filter((name) => name in timings);
  const rows = [
    ["Job", h("span.id", id)],
    ["Submitted by", submitted_by],
    kind === "training"
      ? ["Kernels", formatScaledKernels(spec)]
      : ["Model", buildModelLink(spec.model)],
    ...times.map((name) => [formatName(name), formatDuration(timings[name])]),
  ];
  if (kind !== "training") return buildCard("Details", {}, buildDescriptionList(rows));
  const command = buildCopyableText(formatCurlCommand("jobs", spec), "The same request with curl");
  return buildCard(
    "Details",
    {},
    buildDescriptionList(rows),
    buildDisclosure("The same, from a shell", command),
  );
}

function buildHeader(job) {
  const deleteJob = async () => {
    await requestJson("DELETE", encodePath`jobs/${job.id}`);
    navigate("#/jobs");
  };
  const resubmitJob = async () =>
    navigate(encodePath`#/jobs/${(await postJson("jobs", job.spec)).id}`);
  const actions = isActive(job)
    ? buildButton("Cancel job", () => postJson(encodePath`jobs/${job.id}/cancel`))
    : [
        job.model &&
          h("a.button.primary", { href: encodePath`#/models/${job.model}` }, "Open the model"),
        job.kind === "training" && !job.model && buildButton("Run again", resubmitJob),
        buildDeleteButton(
          "Delete this job",
          "Only its record goes. Any model that it made stays.",
          deleteJob,
        ),
      ];
  return buildPageHeader(job.kind === "training" ? formatTitle(job.spec) : formatName(job.kind), {
    parent: ["Jobs", "#/jobs"],
    badges: buildStatusBadge(job.status),
    description: [
      buildShortId(job.id),
      buildDatasetLink(job.spec.dataset),
      buildTimestamp(job.created_at),
    ],
    actions,
  });
}

/** Returns a node whose `update(job)` re-renders it only when `getKey(job)` changes. */
function buildMemoizedView(render, getKey) {
  const node = h("div.stack.optional");
  let renderedKey;
  node.update = (job) => {
    const key = JSON.stringify(getKey(job) ?? null);
    if (key !== renderedKey) setChildren(node, render(job));
    renderedKey = key;
  };
  return node;
}

export async function loadJobPage({ id, signal }) {
  let job = await getJson(encodePath`jobs/${id}`);
  const views = [
    buildMemoizedView(buildHeader, (job) => job.status),
    buildMemoizedView(buildOutcome, (job) => [
      job.status,
      job.warning,
      job.progress.stage,
      job.progress.fraction,
      job.progress.remaining_seconds,
    ]),
    buildMemoizedView(buildGapCard, (job) => [job.status, job.progress.convergence]),
    buildMemoizedView(buildDetailsCard, (job) => job.status),
    buildMemoizedView(
      (job) => buildLeaderboard(job.progress.leaderboard),
      (job) => job.progress.leaderboard,
    ),
  ];
  const [connectionNotice, liveRegion] = [h("div.optional"), h("p.unseen", { role: "status" })];
  const updateViews = () => {
    views.forEach((node) => node.update(job));
    if (liveRegion.textContent !== job.status) liveRegion.textContent = job.status;
    setChildren(connectionNotice);
  };
  const followJob = async () => {
    while (isActive(job) && !signal.aborted) {
      try {
        for await (job of streamEvents(encodePath`jobs/${id}/events`, signal)) updateViews();
      } catch (error) {
        if (error.status === 404 && !signal.aborted) return navigate();
        setChildren(
          connectionNotice,
          buildNotice("warning", "The connection was lost. Trying again…"),
        );
      }
      await sleep(RETRY_SECONDS);
    }
  };
  updateViews();
  followJob();
  const [header, state, gap, details, leaderboard] = views;
  return [header, connectionNotice, state, h("div.grid", gap, details), leaderboard, liveRegion];
}
