// Restores the session, then renders the page that the URL fragment selects.

import { h } from "./lib/dom.js";
import { hasRole, restoreSession, session } from "./lib/session.js";
import { loadAliasPage, loadAliasesPage } from "./pages/aliases.js";
import { loadComparePage } from "./pages/compare.js";
import { loadDatasetPage } from "./pages/dataset.js";
import { loadDatasetsPage } from "./pages/datasets.js";
import { loadJobPage } from "./pages/job.js";
import { loadJobsPage } from "./pages/jobs.js";
import { loadKeysPage } from "./pages/keys.js";
import { loadModelPage } from "./pages/model/page.js";
import { loadModelsPage } from "./pages/models.js";
import { buildSignInPage } from "./pages/sign-in.js";
import { buildEmptyState, buildErrorState, buildSkeleton } from "./ui/blocks.js";
import { buildShell } from "./ui/shell.js";

// Each section's list page and item page. Each is called with `{id, tab, query, signal}`, where
// `signal` aborts on navigation, and returns the nodes to render.
const SECTIONS = new Map([
  ["datasets", [loadDatasetsPage, loadDatasetPage]],
  ["jobs", [loadJobsPage, loadJobPage]],
  ["models", [loadModelsPage, loadModelPage]],
  ["compare", [loadComparePage]],
  ["aliases", [loadAliasesPage, loadAliasPage]],
  ["keys", [loadKeysPage]],
]);

let layout = null;
let navigation = new AbortController();

async function loadPage(segments, query, signal) {
  try {
    const [section, id, tab] = segments.map(decodeURIComponent);
    const page = SECTIONS.get(section)?.[id ? 1 : 0];
    if (page) return await page({ id, tab, query: new URLSearchParams(query), signal });
  } catch (error) {
    if (error.status !== 404) return buildErrorState(error, showPage);
  }
  const homeLink = h("a.button", { href: "#/" }, "Go to the start");
  return buildEmptyState(
    "circle-alert",
    "Not found",
    "It has been deleted, or the address is wrong.",
    homeLink,
  );
}

async function showPage() {
  navigation.abort();
  document.querySelectorAll("dialog").forEach((dialog) => dialog.remove());
  const { signal } = (navigation = new AbortController());
  const [route, query] = location.hash.slice(2).split("?");
  const segments = (route || (hasRole("train") ? "datasets" : "models")).split("/");
  layout.setCurrentSection(segments[0] === "compare" ? "models" : segments[0]);
  const fromTab = document.activeElement.closest(".tabs");
  const skeletonTimer = setTimeout(
    () => signal.aborted || fromTab || layout.main.replaceChildren(buildSkeleton()),
    250,
  );
  const nodes = await loadPage(segments, query, signal);
  clearTimeout(skeletonTimer);
  if (signal.aborted) return;
  layout.main.replaceChildren(h("div.page", nodes));
  document.title = `${layout.main.querySelector("h1, h2").textContent} · Kernmill`;
  const tab = layout.main.querySelector(".tabs [aria-current]");
  (fromTab && tab ? tab : layout.main).focus({ preventScroll: true });
  scrollTo(0, 0);
}

async function startApp() {
  const error = await restoreSession();
  if (!session.caller) return document.body.replaceChildren(buildSignInPage(error));
  layout = buildShell();
  document.body.replaceChildren(...layout.nodes);
  await showPage();
}

addEventListener("hashchange", () => {
  if (location.hash.startsWith("#code=")) location.reload();
  else if (layout) showPage();
});
// A file that misses a drop zone would otherwise replace the page.
for (const type of ["dragover", "drop"]) {
  addEventListener(
    type,
    (event) => event.dataTransfer.types.includes("Files") && event.preventDefault(),
  );
}
startApp();
