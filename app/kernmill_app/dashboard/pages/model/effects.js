// Each column's effect curve and data density. All plots share one y-axis range.

import { getJson } from "../../lib/api.js";
import { encodePath, h } from "../../lib/dom.js";
import {
  describePositiveScore,
  formatCell,
  formatColumnName,
  formatExact,
  formatInterval,
  formatNumber,
  formatPercent,
  formatScore,
  formatSigned,
} from "../../lib/format.js";
import {
  buildAsyncView,
  buildBar,
  buildCard,
  buildNotice,
  buildSectionHeader,
} from "../../ui/blocks.js";
import {
  buildAxis,
  buildBoundedAxis,
  buildHistogramDataset,
  buildLineDataset,
  buildPlot,
  computeExtent,
  createColorGetter,
  zipPoints,
} from "../../ui/chart.js";
import { buildAutocomplete, buildButton, buildField, buildSelect } from "../../ui/controls.js";

const PAGE_SIZE = 9;
const MAX_SUGGESTIONS = 2000;
// The total length of the tick labels that fit under a plot.
const MAX_TICK_CHARACTERS = 38;
// The fraction of the plot's height that is reserved for the density, at the bottom.
const DENSITY_HEIGHT = 0.18;
const DENSITY_OPTIONS = { yAxisID: "density", hideTooltip: true, order: 2 };

const hasLevels = ({ type, x }) => type === "category" || x.length <= 2;
const formatDate = (time) => new Date(time).toISOString().slice(0, 10);
// A time with no zone is UTC to the server, and would be local to the browser.
const parseTimestamp = (text) =>
  Date.parse(text.length > 10 ? `${text.replace(" ", "T").replace(/Z$/, "")}Z` : text);

function listLevels({ type, x, y, density, other, missing }) {
  const levels = x.map((name, index) => ({
    name: String(name),
    y: y[index],
    share: density.shares[index],
  }));
  const specialLevels = [
    { name: "(other)", ...other },
    { name: "(missing)", ...missing },
  ];
  if (type === "category") levels.sort((a, b) => b.y - a.y);
  return [...levels, ...specialLevels.filter(({ share }) => share)];
}

/** Used instead of a plot if the level names exceed MAX_TICK_CHARACTERS. */
function buildLevelList(column, levels, [low, high]) {
  const maxMagnitude = Math.max(-low, high);
  const cells = levels.map(({ name, y, share }) => [
    h("span", { title: name }, name),
    buildBar(0.5, 0.5 + y / maxMagnitude / 2, y < 0 ? "second" : "first"),
    h("span.number", formatSigned(y)),
    h("small.number", { title: "Share of the rows" }, formatPercent(share)),
  ]);
  return h(
    "div.levels",
    { tabIndex: 0, role: "group", ariaLabel: `The effect of ${column}` },
    cells,
  );
}

function buildVerticalScales([low, high], shares) {
  const axisMin = low - ((high - low) * DENSITY_HEIGHT) / (1 - DENSITY_HEIGHT);
  const afterBuildTicks = (scale) =>
    (scale.ticks = scale.ticks.filter(({ value }) => value >= low));
  const grid = {
    color: ({ tick }) =>
      (tick?.value === 0 ? createColorGetter("edge") : createColorGetter("line", 0.7))(),
  };
  return {
    y: buildBoundedAxis("", [axisMin, high], {
      afterBuildTicks,
      grid,
      ticks: { maxTicksLimit: 9 },
    }),
    density: { type: "linear", display: false, min: 0, max: Math.max(...shares) / DENSITY_HEIGHT },
  };
}

function buildLevelPlot(column, levels, range) {
  const format = (index) => levels[index].name;
  const formatTooltip = ({ name, y, share }) => [
    `${name}: ${formatSigned(y)}`,
    `${formatPercent(share)} of rows`,
  ];
  const buildBars = (valueKey, backgroundColor, overrides) => ({
    data: levels.map((level, index) => ({
      x: String(index),
      y: level[valueKey],
      tooltipText: formatTooltip(level),
    })),
    grouped: false,
    maxBarThickness: 34,
    minBarLength: 1.5,
    borderRadius: 2,
    backgroundColor,
    ...overrides,
  });
  const datasets = [
    buildBars("y", ({ raw }) => createColorGetter(raw?.y < 0 ? "second" : "first", 0.85)()),
    buildBars("share", createColorGetter("faint", 0.28), DENSITY_OPTIONS),
  ];
  const x = buildAxis("", {
    type: "category",
    format,
    grid: { drawOnChartArea: false },
    ticks: { autoSkip: false },
  });
  const description = `The effect of ${column}. ${levels.map((level) => formatTooltip(level)[0]).join(", ")}`;
  return buildPlot(
    description,
    datasets,
    {
      x,
      ...buildVerticalScales(
        range,
        levels.map(({ share }) => share),
      ),
    },
    "bar",
  );
}

function buildValueAxis({ type, unit }, xs) {
  const [bounds, grid] = [computeExtent(xs), { drawOnChartArea: false }];
  if (type === "date") {
    const afterBuildTicks = (scale) => (scale.ticks = bounds.map((value) => ({ value })));
    return buildBoundedAxis("", bounds, {
      format: formatDate,
      grid,
      afterBuildTicks,
      ticks: { align: "inner" },
    });
  }
  // Four-digit values are often years or codes, so omit the thousands separator.
  const isYearLike = bounds[1] < 10_000 && bounds[0] >= 1000;
  const format = (value) =>
    `${isYearLike ? formatExact(value) : formatNumber(value)}${unit && ` ${unit}`}`;
  return buildBoundedAxis("", bounds, {
    format,
    grid,
    ticks: { maxTicksLimit: 8, precision: xs.every(Number.isInteger) ? 0 : undefined },
  });
}

function buildCurvePlot(curve, range) {
  const {
    column,
    y,
    density: { edges, shares },
  } = curve;
  const parseValue = curve.type === "date" ? parseTimestamp : Number;
  const xs = curve.x.map(parseValue);
  const buildStems = () => xs.flatMap((x, index) => zipPoints([x, x, x], [0, shares[index], null]));
  const density = edges
    ? buildHistogramDataset(edges.map(parseValue), shares, "faint", 0.28, DENSITY_OPTIONS)
    : buildLineDataset(buildStems(), "faint", {
        ...DENSITY_OPTIONS,
        borderWidth: 8,
        borderColor: createColorGetter("faint", 0.28),
        pointHoverRadius: 0,
      });
  const fill = () => ({
    target: "origin",
    above: createColorGetter("first", 0.14)(),
    below: createColorGetter("second", 0.18)(),
  });
  const formatTooltip = (index) => [
    `At ${formatCell(curve.x[index])}`,
    `Adds ${formatSigned(y[index])}`,
  ];
  const data = zipPoints(xs, y).map((point, index) => ({
    ...point,
    tooltipText: formatTooltip(index),
  }));
  const effect = buildLineDataset(data, "first", { pointRadius: edges ? 0 : 2.5, fill });
  const description = `The effect of ${column}, which runs from ${formatInterval(computeExtent(y), formatSigned)}`;
  const scales = { x: buildValueAxis(curve, xs), ...buildVerticalScales(range, shares) };
  return buildPlot(description, [effect, density], scales);
}

function buildCurveCard(curve, range) {
  const { importance, missing, x } = curve;
  const name = formatColumnName(curve.column);
  if (!importance || !x.length) return buildCard(name, {}, h("p.unused", "No effect on the score"));
  const actions = h(
    "small.number",
    { title: "The mean size of its effect" },
    `± ${formatScore(importance)}`,
  );
  if (hasLevels(curve)) {
    const levels = listLevels(curve);
    const fits = levels.every(
      (level) => levels.length * (level.name.length + 1) <= MAX_TICK_CHARACTERS,
    );
    return buildCard(
      name,
      { actions },
      (fits ? buildLevelPlot : buildLevelList)(name, levels, range),
    );
  }
  const missingNote =
    missing.share > 0 &&
    h("small", `Missing in ${formatPercent(missing.share)} of rows: ${formatSigned(missing.y)}`);
  return buildCard(name, { actions }, buildCurvePlot(curve, range), missingNote);
}

const listContributions = (curve) =>
  hasLevels(curve) ? listLevels(curve).map(({ y }) => y) : curve.y;

async function loadCurveCards(model, query) {
  const fetchPage = (cursor) =>
    getJson(encodePath`models/${model.id}/curves`, { limit: PAGE_SIZE, ...query, cursor });
  let page = await fetchPage();
  const [curves, grid] = [[], h(query.column ? "div.grid" : "div.grid.tiles")];
  const moreButton = buildButton("Show more columns", async () =>
    appendPage((page = await fetchPage(page.next))),
  );
  const appendPage = ({ items, next }) => {
    curves.push(...items);
    const range = computeExtent([0, ...curves.flatMap(listContributions)], 0.06);
    grid.replaceChildren(...curves.map((curve) => buildCurveCard(curve, range)));
    moreButton.hidden = !next;
  };
  appendPage(page);
  const note = `Grey shows the density of ${formatNumber(page.sample.rows)} ${page.sample.of}. ± is the mean size of an effect.`;
  return [grid, h("div.section-header", h("small", note), moreButton)];
}

export async function loadEffects(model) {
  const { items: inputs } = await getJson(encodePath`models/${model.id}/inputs`, {
    limit: MAX_SUGGESTIONS,
  });
  const description = h("span");
  const classSelect =
    model.classes?.length > 2 && buildSelect(model.classes, { onchange: () => reload() });
  const columnInput = buildAutocomplete(
    inputs.map(({ name }) => name),
    { type: "search", placeholder: "All", onchange: () => reload() },
  );
  const updateQuery = () => {
    const positiveClass = classSelect ? classSelect.value : model.classes?.[1];
    description.textContent = `Exactly what each column adds to the score, largest first. Higher ${describePositiveScore(model, positiveClass)}.`;
    return { class: classSelect ? classSelect.value : null, column: columnInput.value };
  };
  const handleMissingColumn = (error) =>
    error.code === "missing_column" ? buildNotice("warning", error.message) : Promise.reject(error);
  const container = buildAsyncView(
    (query) => loadCurveCards(model, query).catch(handleMissingColumn),
    updateQuery(),
  );
  const reload = () => container.reload(updateQuery());
  const actions = [
    classSelect && buildField("Class", classSelect),
    inputs.length > PAGE_SIZE && buildField("Column", columnInput),
  ];
  return [buildSectionHeader("Effect of each column", description, actions), container];
}
