// One model's header and tabs.

import { getAllItems, getJson, requestJson } from "../../lib/api.js";
import { encodePath, h, navigate } from "../../lib/dom.js";
import { formatKernels, formatName, formatTitle } from "../../lib/format.js";
import { hasRole } from "../../lib/session.js";
import {
  buildAsyncView,
  buildErrorState,
  buildPageHeader,
  buildTimestamp,
} from "../../ui/blocks.js";
import { buildDeleteButton } from "../../ui/dialog.js";
import { buildAliasBadges, buildDatasetLink, buildShortId } from "../../ui/links.js";
import { buildPromoteButton } from "../../ui/promote.js";
import { buildDetailsTab } from "./details.js";
import { buildEnsembleTab } from "./ensemble.js";
import { buildExplanationTab } from "./explanation.js";
import { loadKernelsTab } from "./kernels.js";
import { loadMonitoringTab } from "./monitoring.js";
import { buildPerformanceTab } from "./performance.js";
import { loadPredictTab } from "./predict.js";

// [name, label, render(model, capabilities), isAvailable(capabilities)]
const TABS = [
  ["performance", "Performance", buildPerformanceTab],
  ["explanation", "Explanation", buildExplanationTab],
  [
    "ensemble",
    "Ensemble",
    buildEnsembleTab,
    (capabilities) => capabilities.ensemble && hasRole("train"),
  ],
  ["kernels", "Kernels", loadKernelsTab],
  ["predict", "Try it", loadPredictTab],
  ["monitoring", "Monitoring", loadMonitoringTab, () => hasRole("train")],
  ["details", "Details", buildDetailsTab],
];

function buildHeader(model, aliases) {
  const deleteModel = async () => {
    await requestJson("DELETE", encodePath`models/${model.id}`);
    navigate("#/models");
  };
  return buildPageHeader(formatTitle(model.spec), {
    parent: ["Models", "#/models"],
    badges: buildAliasBadges(aliases, model.id),
    description: [
      buildShortId(model.id),
      formatName(model.task),
      formatKernels(model.spec, model.n_kernels),
      hasRole("train") && buildDatasetLink(model.spec.dataset),
      buildTimestamp(model.created_at),
    ],
    actions: hasRole("train") && [
      buildPromoteButton(model, "primary"),
      buildDeleteButton(
        "Delete this model",
        "It cannot be brought back, even by a rollback.",
        deleteModel,
      ),
    ],
  });
}

export async function loadModelPage({ id, tab }) {
  const model = await getJson(encodePath`models/${id}`);
  const capabilitiesPromise = getJson(encodePath`models/${model.id}/explain`).catch(
    (error) => error,
  );
  const [capabilities, aliases] = await Promise.all([capabilitiesPromise, getAllItems("aliases")]);
  // A model that the server cannot load can still be deleted.
  if (capabilities instanceof Error)
    return [buildHeader(model, aliases), buildErrorState(capabilities, () => navigate())];
  const availableTabs = TABS.filter(([, , , isAvailable]) => isAvailable?.(capabilities) ?? true);
  const [current, , renderTab] = availableTabs.find(([name]) => name === tab) ?? availableTabs[0];
  const buildTabLink = ([name, text]) =>
    h(
      "a",
      { href: encodePath`#/models/${model.id}/${name}`, ariaCurrent: name === current && "page" },
      text,
    );
  const tabs = h("nav.tabs", { ariaLabel: "Views of this model" }, availableTabs.map(buildTabLink));
  return [buildHeader(model, aliases), tabs, buildAsyncView(renderTab, model, capabilities)];
}
