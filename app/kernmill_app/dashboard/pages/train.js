// The form that builds a job spec, validates it with a dry run on each edit, and submits it.

import { getChoices, getJson, postJson } from "../lib/api.js";
import { formatCurlCommand } from "../lib/curl.js";
import { debounce, encodePath, h, navigate, setChildren } from "../lib/dom.js";
import { formatBytes, formatCount, formatInlineName, formatName } from "../lib/format.js";
import {
  buildCard,
  buildDisclosure,
  buildNotice,
  buildWarnings,
  renderInlineCode,
} from "../ui/blocks.js";
import {
  buildAutocomplete,
  buildCopyableText,
  buildField,
  buildForm,
  buildRadioGroup,
  buildSelect,
  buildSubmitButton,
  readFormValues,
} from "../ui/controls.js";

const MAX_OPTIONS = 500;
const GOALS = [
  ["accurate", "Most accurate", "Learns a scale for each column, and keeps the best kernels.", {}],
  [
    "explainable",
    "Explainable",
    "A curve for each column, and exact reasons for each row.",
    { kernels: [{ type: "stump", columns: "each" }] },
  ],
  ["outliers", "Find outliers", "Learns what is usual. It needs no target.", { task: "one_class" }],
];
const LOSSES = ["hinge", "logistic", "epsilon_insensitive", "squared"];
const NUMERIC_FIELDS = [
  "C",
  "p",
  "centers",
  "time_limit",
  "seed",
  "promote.margin",
  "promote.min_value",
];
const PROMOTE_PREFIX = "promote.";
const SHUFFLE = "(shuffle)";
// Each rule's label, and its `decision_threshold` given the number that is entered beside it.
const THRESHOLD_RULES = {
  f1: ["Best F1", () => ({ metric: "f1" })],
  balanced_accuracy: ["Best balanced accuracy", () => ({ metric: "balanced_accuracy" })],
  probability: ["A probability", (value) => value],
  min_precision: ["Minimum precision", (value) => ({ min_precision: value })],
  min_recall: ["Minimum recall", (value) => ({ min_recall: value })],
  costs: [
    "Cost of a miss, in false alarms",
    (value) => ({ costs: { false_positive: 1, false_negative: value } }),
  ],
};

function buildColumnPicker({ columns }, placeholder, properties) {
  const names = columns.map(({ name }) => name);
  if (names.length <= MAX_OPTIONS) return buildSelect([["", placeholder], ...names], properties);
  const firstAndLastNames = [...names.slice(0, MAX_OPTIONS / 2), ...names.slice(-MAX_OPTIONS / 2)];
  return buildAutocomplete(firstAndLastNames, { placeholder: placeholder, ...properties });
}

function buildAdvancedFields(dataset, otherDatasets, { kernels, metrics, scales }) {
  const buildNameSelect = (name, defaultText, values) =>
    buildSelect([["", defaultText], ...values.map((value) => [value, formatName(value)])], {
      name,
    });
  const buildNumberInput = (name, placeholder, min, step = "any") =>
    h("input", { type: "number", name, placeholder, min, step });
  const kernel = buildNameSelect("kernels", "By the goal", kernels);
  if (dataset.format === "precomputed") kernel.value = "precomputed";
  const searchable = metrics.filter(({ task }) => task !== "one_class").map(({ name }) => name);
  const scalings = scales.filter((name) => name !== "auto");
  const holdoutOptions = otherDatasets.map(({ id, name }) => [id, `On ${name}`]);
  const centersProperties = { name: "centers", placeholder: "Automatic", pattern: "all|[0-9]+" };
  const dateNames = dataset.columns.filter(({ type }) => type === "date").map(({ name }) => name);
  const timeProperties = { name: "time", placeholder: "The sorted date" };
  const ruleOptions = Object.entries(THRESHOLD_RULES).map(([name, [label]]) => [name, label]);
  const extraSpecInput = h("textarea", {
    name: "more",
    spellcheck: false,
    placeholder: '{"search": {"folds": 10}}',
  });
  return [
    h(
      "div.grid.fields",
      buildField("Task", buildNameSelect("task", "Automatic", ["classification", "regression"])),
      buildField("Kernel", kernel),
      buildField("Loss", buildNameSelect("loss", "Automatic", LOSSES)),
      buildField("Metric", buildNameSelect("search.metric", "Automatic", searchable)),
      buildField("Cost of errors, C", buildNumberInput("C", "Searched", 0)),
      buildField("Weight norm, p", buildNumberInput("p", "1.33", 1)),
      buildField("Scaling", buildNameSelect("scale", "Automatic", scalings)),
      buildField(
        "Target transform",
        buildNameSelect("target_transform", "Automatic", ["none", "log"]),
      ),
      buildField("Nyström centers", buildAutocomplete(["all"], centersProperties)),
      buildField("Device", buildNameSelect("device", "Automatic", ["cpu", "cuda"])),
      buildField("Class weights", buildNameSelect("class_weight", "Equal", ["balanced"])),
      buildField(
        "Positive class",
        h("input", { name: "positive_class", placeholder: "Automatic" }),
      ),
      buildField(
        "Decision threshold",
        buildSelect([["", "Automatic"], ...ruleOptions], { name: "decision_threshold" }),
      ),
      buildField("Value for that rule", buildNumberInput("threshold_value", "None", 0)),
      buildField(
        "Validate forwards by",
        buildAutocomplete([...dateNames, SHUFFLE], timeProperties),
      ),
      buildField(
        "Evaluation",
        buildSelect([["", "Cross-validation"], ["none", "None"], ...holdoutOptions], {
          name: "evaluate",
        }),
      ),
      buildField("Time limit, seconds", buildNumberInput("time_limit", "The server's", 0)),
      buildField("Keep together by", buildColumnPicker(dataset, "No column", { name: "group" })),
      buildField("Row weights", buildColumnPicker(dataset, "No column", { name: "weight" })),
      buildField("Seed", buildNumberInput("seed", "0", 0, 1)),
    ),
    buildField(
      "More of the job spec, as JSON",
      extraSpecInput,
      "These fields replace those above.",
    ),
  ];
}

function buildPromotionFields(otherDatasets, { metrics }) {
  const holdoutOptions = otherDatasets.map(({ id, name }) => [id, name]);
  const metricOptions = metrics
    .filter(({ task }) => task !== "one_class")
    .map(({ name }) => [name, formatName(name)]);
  const buildPromotionSelect = (name, placeholder, options) =>
    buildSelect([["", placeholder], ...options], { name: PROMOTE_PREFIX + name });
  const buildNumberInput = (name, placeholder) =>
    h("input", { type: "number", name: PROMOTE_PREFIX + name, placeholder, step: "any" });
  return h(
    "div.grid.fields",
    buildField(
      "Alias to move",
      h("input", { name: `${PROMOTE_PREFIX}alias`, placeholder: "None" }),
    ),
    buildField("Holdout", buildPromotionSelect("dataset", "Choose a dataset", holdoutOptions)),
    buildField("Compare by", buildPromotionSelect("metric", "The search's metric", metricOptions)),
    buildField("Margin", buildNumberInput("margin", "0")),
    buildField(
      "Minimum value",
      buildNumberInput("min_value", "Beat the baseline"),
      "For an error metric, the maximum.",
    ),
  );
}

/** Moves the `promote.*` form values of `spec` into its `promote` object. */
function nestPromotionValues(spec) {
  for (const key of Object.keys(spec).filter((key) => key.startsWith(PROMOTE_PREFIX))) {
    spec.promote = { ...spec.promote, [key.slice(PROMOTE_PREFIX.length)]: spec[key] };
    delete spec[key];
  }
}

function parseExtraSpec(text = "{}") {
  const createError = (reason) =>
    Object.assign(new Error(`The added JSON ${reason}.`), { field: "more" });
  let parsed;
  try {
    parsed = JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw createError(`is not valid: ${error.message}`);
  }
  if (Object.getPrototypeOf(parsed ?? 0) !== Object.prototype)
    throw createError("must be an object");
  return parsed;
}

/** Includes only non-default fields, so that the displayed curl command stays short. */
function buildSpec(dataset, values, ignored) {
  const {
    target,
    goal,
    kernels,
    evaluate,
    more: extraSpecText,
    "search.metric": metric,
    decision_threshold: thresholdRule,
    threshold_value: thresholdValue,
    ...scalarFields
  } = values;
  const spec = {
    dataset: dataset.id,
    target,
    ...scalarFields,
    ...GOALS.find(([name]) => name === goal)[3],
  };
  // `centers` may also be "all".
  for (const name of NUMERIC_FIELDS) if (!isNaN(spec[name])) spec[name] = Number(spec[name]);
  nestPromotionValues(spec);
  if (kernels) spec.kernels = [{ ...spec.kernels?.[0], type: kernels }];
  if (evaluate) spec.evaluate = evaluate === "none" ? evaluate : { dataset: evaluate };
  if (spec.time === SHUFFLE) spec.time = false;
  if (thresholdRule)
    spec.decision_threshold = THRESHOLD_RULES[thresholdRule][1](Number(thresholdValue ?? 0));
  const ignore = [...ignored].filter((name) => name !== target);
  if (ignore.length) spec.ignore = ignore;
  const extraSpec = parseExtraSpec(extraSpecText);
  if (metric) extraSpec.search = { metric, ...extraSpec.search };
  return { ...spec, ...extraSpec };
}

const buildErrorNotice = (error) => buildNotice("warning", renderInlineCode(error.message));

function describePlan(plan) {
  const { task, search, time, positive_class: positiveClass } = plan.spec;
  const tuned = search.metric ? `, tuned for ${formatInlineName(search.metric)}` : "";
  const text = `${formatName(task)} on ${formatCount(plan.rows, "row")}${tuned}. It needs about ${formatBytes(plan.memory.estimate_bytes)} of memory.`;
  const notes = [
    positiveClass != null && `The positive class is ${positiveClass}.`,
    time && `It is validated on later rows, by ${time}.`,
  ];
  return [
    buildNotice("info", [text, ...notes].filter(Boolean).join(" ")),
    buildWarnings(plan.warnings),
  ];
}

/** Calls `onTarget` when the target changes. Call the returned `refresh` if `ignored` changes. */
export async function loadTrainForm(dataset, ignored, onTarget, signal) {
  const [datasets, choices] = await Promise.all([
    getJson("datasets", { limit: 50, columns: 0 }),
    getChoices(),
  ]);
  const otherDatasets = datasets.items.filter(({ id }) => id !== dataset.id);
  const hasLabelColumn = ["libsvm", "precomputed"].includes(dataset.format);
  const target = buildColumnPicker(dataset, "Choose a column", {
    name: "target",
    value: hasLabelColumn && "label",
  });
  const [plan, command] = [
    h("div.stack.optional", { role: "status" }),
    buildCopyableText("", "The same request with curl"),
  ];
  const readSpec = () => buildSpec(dataset, readFormValues(fields), ignored);
  const showPlan = (view) => (setChildren(plan, view).ariaBusy = "false");
  let latestEditId = 0;

  const validateSpec = debounce(async (spec, editId) => {
    if (signal.aborted || editId !== latestEditId) return;
    const view = await postJson("jobs", spec, { dry_run: true }).then(
      describePlan,
      buildErrorNotice,
    );
    if (editId === latestEditId) showPlan(view);
  });
  const refresh = () => {
    latestEditId += 1;
    try {
      const spec = readSpec();
      target.required = spec.task !== "one_class" && !spec.target;
      command.text.textContent = formatCurlCommand("jobs", spec);
      if (target.required) return showPlan(null);
      plan.ariaBusy = "true";
      validateSpec(spec, latestEditId);
    } catch (error) {
      showPlan(buildErrorNotice(error));
    }
  };
  const submitJob = async () => {
    latestEditId += 1;
    showPlan(null);
    navigate(encodePath`#/jobs/${(await postJson("jobs", readSpec())).id}`);
  };
  const fields = buildForm(
    submitJob,
    buildField("Column to predict", target),
    buildRadioGroup("Goal", "goal", GOALS),
    buildDisclosure("Advanced settings", buildAdvancedFields(dataset, otherDatasets, choices)),
    buildDisclosure("Promotion gate", buildPromotionFields(otherDatasets, choices)),
    buildSubmitButton("Train"),
  );
  fields.addEventListener("input", refresh);
  target.oninput = () => onTarget(target.value);
  onTarget(target.value);
  refresh();
  const commandField = h("div.field", h("small", "The same, from a shell"), command);
  // The plan comes after the button, which would otherwise move as it is about to be pressed.
  return { node: buildCard("Train a model", {}, fields, plan, commandField), refresh };
}
