// Static and paginated tables.

import { getJson } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { buildButton } from "./controls.js";

export const PAGE_SIZE = 25;

// A column is [heading, (item) => cell, classes]. Of the classes, "number" aligns it right, "wide"
// hides it on a narrow screen, "fit" minimizes its width, and "grow" widens it for a bar.
const buildRows = (columns, items) =>
  items.map((item) =>
    h(
      "tr",
      columns.map(([, buildCell, className]) => h("td", { className }, buildCell(item))),
    ),
  );

export function buildTable(name, columns, items) {
  const headings = columns.map(([text, , className]) => h("th", { scope: "col", className }, text));
  const parts = [h("thead", h("tr", headings)), h("tbody", buildRows(columns, items))];
  return h("div.table", h("table", { ariaLabel: name }, parts));
}

/** Builds a table with a "Show more" button. `loadPage(cursor)` returns `{items, next}`. */
function buildExpandableTable(name, columns, { items, next }, loadPage) {
  const node = buildTable(name, columns, items);
  const appendPage = async () => {
    ({ items, next } = await loadPage(next));
    node.querySelector("tbody").append(...buildRows(columns, items));
    if (!next) footer.remove();
  };
  const footer = h("div.more", buildButton("Show more", appendPage, { tone: "quiet" }));
  return [node, next ? footer : null];
}

/** Returns a table of the list at `route`, or null if it is empty. `firstPage` saves a request. */
export async function loadPagedTable(name, columns, route, query, firstPage) {
  const loadPage = (cursor) => getJson(route, { limit: PAGE_SIZE, ...query, cursor });
  const page = firstPage ?? (await loadPage());
  return page.items.length ? buildExpandableTable(name, columns, page, loadPage) : null;
}

/** Builds a table of in-memory `items` that initially shows `pageSize` rows. */
export function buildLongTable(name, columns, items, pageSize) {
  const loadPage = (offset, limit = 10 * pageSize) => ({
    items: items.slice(offset, offset + limit),
    next: offset + limit < items.length && offset + limit,
  });
  return buildExpandableTable(name, columns, loadPage(0, pageSize), loadPage);
}

/** Builds a row's title cell, whose link covers the entire row. */
export const buildRowLink = (href, text, note, badges) => [
  h("a.row-link", { href }, text),
  badges,
  note && h("small", note),
];
