// A form that predicts and explains one row, and a drop zone for batch prediction.

import { downloadFile, getAllItems, getJson, postJson } from "../../lib/api.js";
import { formatCurlCommand } from "../../lib/curl.js";
import { debounce, encodePath, h, setChildren } from "../../lib/dom.js";
import { formatColumnName, formatCount } from "../../lib/format.js";
import { hasRole } from "../../lib/session.js";
import {
  buildAsyncView,
  buildCard,
  buildDisclosure,
  buildNotice,
  buildWarnings,
  renderInlineCode,
} from "../../ui/blocks.js";
import {
  buildAutocomplete,
  buildCopyableText,
  buildField,
  buildForm,
  buildSearchBox,
  buildSelect,
  buildSubmitButton,
} from "../../ui/controls.js";
import { buildDropZone } from "../../ui/drop.js";
import { buildPredictionResult, COVERAGE } from "./answer.js";

const MAX_FIELDS = 24;
const MAX_SUGGESTIONS = 200;
const TOP_CONTRIBUTIONS = 10;
const TOP_SUPPORT_VECTORS = 5;
const MISSING = ["", "Missing"];

const getIntervalQuery = (model) => (model.max_coverage >= COVERAGE ? { coverage: COVERAGE } : {});

function getInitialValue({ typical, categories }) {
  if (typeof typical !== "number") return typical ?? categories?.[0] ?? null;
  return Number.isInteger(typical) ? typical : +typical.toPrecision(6);
}

/** A duration must state its unit. */
export const buildRequestRow = (inputs, row) =>
  Object.fromEntries(
    inputs.map(({ name, unit }) => {
      const value = row.get(name);
      return [name, unit === "days" && value !== null ? `${value} days` : value];
    }),
  );

export const buildTypicalRow = (inputs) =>
  new Map(inputs.map((input) => [input.name, getInitialValue(input)]));

/** The control has no `name`, as a column's could shadow one of the form's own properties. */
function buildInputField({ name, type, unit, categories }, row) {
  const parse =
    { number: Number, boolean: (text) => text === "true" }[categories ? null : type] ?? String;
  const oninput = ({ target }) => row.set(name, target.value === "" ? null : parse(target.value));
  const properties = { value: String(row.get(name) ?? ""), oninput };
  const inputProperties = { placeholder: "Missing", ...properties };
  const buildControl = () => {
    // The `predict` role does not receive rare categories, so allow free text.
    if (categories && !hasRole("train")) return buildAutocomplete(categories, inputProperties);
    const options = categories ?? (type === "boolean" && ["true", "false"]);
    if (options) return buildSelect([...options, MISSING], properties);
    if (type === "text") return h("input", inputProperties);
    return h("input", {
      type: type === "date" ? "date" : "number",
      step: "any",
      ...inputProperties,
    });
  };
  return buildField(formatColumnName(name) + (unit && ` (${unit})`), buildControl());
}

function buildFileCard(model) {
  const notes = h("div.optional");
  const keepInput = buildAutocomplete(model.columns.slice(0, MAX_SUGGESTIONS), {
    value: model.spec.id,
    placeholder: "None",
  });
  const sendFile = async (file) => {
    const query = {
      name: file.name,
      format: "csv",
      keep: keepInput.value,
      ...getIntervalQuery(model),
    };
    setChildren(notes);
    try {
      const headers = await downloadFile(
        encodePath`models/${model.id}/predict`,
        "predictions.csv",
        {
          query,
          file,
        },
      );
      setChildren(notes, buildWarnings(JSON.parse(headers.get("Kernmill-Warnings") ?? "[]")));
    } catch (error) {
      setChildren(notes, buildNotice("bad", renderInlineCode(error.message)));
    }
  };
  return [
    buildField(
      "Column to keep beside a file's predictions",
      keepInput,
      "Such as an id, to join them back.",
    ),
    buildDropZone(
      "Predict a whole file",
      "Drop it here, and the predictions are saved as CSV.",
      sendFile,
    ),
    notes,
  ];
}

/** Sorts `inputs` by decreasing importance if there are more than MAX_FIELDS. */
async function sortByImportance(inputs, model, capabilities) {
  if (inputs.length <= MAX_FIELDS || !capabilities.importance) return inputs;
  const { items } = await getJson(encodePath`models/${model.id}/importance`, { limit: MAX_FIELDS });
  const ranks = new Map(items.map(({ column }, rank) => [column, rank]));
  const getRank = ({ name }) => ranks.get(name) ?? MAX_FIELDS;
  return inputs.toSorted((a, b) => getRank(a) - getRank(b));
}

/** False for a precomputed kernel, whose input is a row of the Gram matrix. */
export const supportsManualInput = ({ spec }) =>
  spec.kernels.every(({ type }) => type !== "precomputed");

export async function loadPredictTab(model, capabilities) {
  if (!supportsManualInput(model)) return buildFileCard(model);
  const inputs = await getAllItems(encodePath`models/${model.id}/inputs`, 100_000);
  const row = buildTypicalRow(inputs);
  const command = buildCopyableText("", "The same request with curl");
  const loadPrediction = async () => {
    const body = { rows: [buildRequestRow(inputs, row)] };
    command.text.textContent = formatCurlCommand(encodePath`models/${model.id}/predict`, body);
    const query = {
      top: TOP_CONTRIBUTIONS,
      support_vectors: !capabilities.additive && hasRole("train") ? TOP_SUPPORT_VECTORS : 0,
    };
    const responses = [
      postJson(encodePath`models/${model.id}/predict`, body, getIntervalQuery(model)),
      postJson(encodePath`models/${model.id}/explain`, body, query),
    ];
    // Copy `row`, because the user can edit it before the responses arrive.
    return buildPredictionResult(model, new Map(row), ...(await Promise.all(responses)));
  };
  const result = buildAsyncView(loadPrediction);
  result.ariaLive = "polite";

  const ordered = await sortByImportance(inputs, model, capabilities);
  const grid = h("div.grid.fields");
  const search = buildSearchBox("Find a column", () => showFields());
  const showFields = () => {
    const matches = ordered.filter(({ name }) => search.matchesQuery(name));
    const hiddenCount = matches.length - MAX_FIELDS;
    setChildren(
      grid,
      matches.slice(0, MAX_FIELDS).map((input) => buildInputField(input, row)),
      hiddenCount > 0 &&
        h("small.whole", `${formatCount(hiddenCount, "more column")} can be found by name.`),
      !matches.length && h("p.muted.whole", "No column has that name."),
    );
  };
  showFields();
  const fields = buildForm(
    () => result.reload(),
    grid,
    h("div.actions", buildSubmitButton("Predict")),
  );
  fields.addEventListener(
    "input",
    debounce(() => result.isConnected && fields.checkValidity() && result.reload()),
  );
  const description = hasRole("train")
    ? "It starts from typical values."
    : "An empty field is missing.";
  const actions = inputs.length > MAX_FIELDS && search;
  const inputCard = buildCard(
    "A row",
    { description, actions },
    fields,
    buildDisclosure("The same, from a shell", command),
  );
  return h("div.grid.trial", inputCard, result, h("div.stack", buildFileCard(model)));
}
