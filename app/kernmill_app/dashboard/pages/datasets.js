// Uploads a file, and lists those that are stored.

import { getChoices, uploadFile } from "../lib/api.js";
import { encodePath, h, navigate, setChildren } from "../lib/dom.js";
import { formatNumber } from "../lib/format.js";
import {
  buildBadge,
  buildDisclosure,
  buildListCard,
  buildNotice,
  buildPageHeader,
  buildTimestamp,
  renderInlineCode,
} from "../ui/blocks.js";
import { buildButton, buildField, buildSelect, readFormValues } from "../ui/controls.js";
import { buildDropZone } from "../ui/drop.js";
import { buildRowLink, loadPagedTable } from "../ui/table.js";

const AUTOMATIC = ["", "Automatic"];

function buildReadingOptions(formats) {
  const buildOptionSelect = (name, ...options) => buildSelect([AUTOMATIC, ...options], { name });
  const buildTextInput = (name, placeholder) => h("input", { name, placeholder });
  return h(
    "div.grid.fields",
    buildField("Format", buildOptionSelect("format", ...formats)),
    buildField(
      "First row",
      buildOptionSelect("header", ["true", "Column names"], ["false", "Data"]),
    ),
    buildField(
      "Delimiter",
      buildOptionSelect(
        "delimiter",
        [",", "Comma"],
        [";", "Semicolon"],
        ["tab", "Tab"],
        ["space", "Space"],
        ["|", "Bar"],
      ),
    ),
    buildField("Decimal mark", buildOptionSelect("decimal", [".", "Point"], [",", "Comma"])),
    buildField(
      "Dates",
      buildOptionSelect("date_order", ["dmy", "Day first"], ["mdy", "Month first"]),
    ),
    buildField("Encoding", buildTextInput("encoding", "Automatic")),
    buildField("Worksheet", buildTextInput("sheet", "Automatic")),
    buildField("Column types", buildTextInput("types", '{"zip": "category"}')),
  );
}

function buildUploader({ formats }, signal) {
  const options = buildReadingOptions(formats);
  const optionsDisclosure = buildDisclosure("Reading options", options);
  const errorContainer = h("div.optional");
  const sendFile = async (file, onProgress) => {
    setChildren(errorContainer);
    try {
      const { id } = await uploadFile("datasets", file, readFormValues(options), onProgress);
      if (!signal.aborted) navigate(encodePath`#/datasets/${id}`);
    } catch (error) {
      if (error.status === 422) optionsDisclosure.open = true;
      const retryButton = buildButton("Try again", () => zone.handleFile(file));
      setChildren(
        errorContainer,
        buildNotice(
          "bad",
          h("strong", `${file.name} was not uploaded`),
          h("p", renderInlineCode(error.message)),
          retryButton,
        ),
      );
    }
  };
  const description = "CSV, Excel, Parquet, JSON, ARFF or LIBSVM. It may be compressed.";
  const zone = buildDropZone("Drop a file here, or choose one", description, sendFile);
  return [zone, errorContainer, optionsDisclosure];
}

const COLUMNS = [
  ["Name", ({ id, name }) => buildRowLink(encodePath`#/datasets/${id}`, name)],
  ["Format", ({ format }) => buildBadge(format), "wide"],
  ["Rows", ({ rows }) => formatNumber(rows), "number"],
  ["Columns", ({ n_columns }) => formatNumber(n_columns), "number"],
  ["Uploaded", ({ created_at }) => buildTimestamp(created_at), "number wide"],
];

export async function loadDatasetsPage({ signal }) {
  const tablePromise = loadPagedTable("Datasets", COLUMNS, "datasets", { columns: 0 });
  const [list, choices] = await Promise.all([tablePromise, getChoices()]);
  const description = "Upload a table, pick the column to predict, and train.";
  return [
    buildPageHeader("Datasets", { description }),
    buildUploader(choices, signal),
    list && buildListCard(list),
  ];
}
