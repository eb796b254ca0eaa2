// Links to API resources, labelled with their display names.

import { getJson } from "../lib/api.js";
import { encodePath, h } from "../lib/dom.js";
import { shortenId } from "../lib/format.js";
import { hasRole } from "../lib/session.js";
import { buildIcon } from "./blocks.js";

const datasetNames = new Map();

/** Shows the short id, and replaces it with the dataset's name if the dataset still exists. */
export function buildDatasetName(id, tag = "span") {
  const node = h(tag, { title: id }, `dataset ${shortenId(id)}`);
  if (!hasRole("train")) return node;
  if (!datasetNames.has(id)) {
    datasetNames.set(
      id,
      getJson(encodePath`datasets/${id}`, { columns: 0 }).then(
        ({ name }) => name,
        () => null,
      ),
    );
  }
  node.ariaBusy = "true";
  datasetNames.get(id).then((name) => {
    node.ariaBusy = null;
    if (name) Object.assign(node, { textContent: name, href: encodePath`#/datasets/${id}` });
  });
  return node;
}

export const buildDatasetLink = (id) => buildDatasetName(id, "a");

export const buildShortId = (id) => h("span.id", { title: id }, shortenId(id));

export const buildModelLink = (id) =>
  h("a", { href: encodePath`#/models/${id}` }, buildShortId(id));

export const buildAliasBadges = (aliases, model) =>
  aliases
    .filter((alias) => alias.model === model)
    .map(({ name }) =>
      h("a.badge.accent", { href: encodePath`#/aliases/${name}` }, buildIcon("tag"), name),
    );
