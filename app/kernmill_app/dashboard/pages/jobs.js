// The job list, polled while the page is open.

import { getJson } from "../lib/api.js";
import { encodePath, h, navigate, setChildren, sleep } from "../lib/dom.js";
import { formatDuration, formatKernels, formatName, formatTitle } from "../lib/format.js";
import {
  buildEmptyState,
  buildListCard,
  buildPageHeader,
  buildStatusBadge,
  buildTimestamp,
} from "../ui/blocks.js";
import { buildField, buildSelect } from "../ui/controls.js";
import { buildDatasetName } from "../ui/links.js";
import { PAGE_SIZE, buildRowLink, loadPagedTable } from "../ui/table.js";

const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];
const POLL_SECONDS = 2;

const buildStatusCell = (job) => [
  buildStatusBadge(job.status),
  job.status === "running" &&
    h("progress", { value: job.progress.fraction, ariaLabel: "Progress" }),
];

/** The result's `update(job)` modifies one row in place, which preserves keyboard focus. */
async function loadJobTable(filter, firstPage) {
  const cells = new Map();
  const update = (job) => {
    const [stateCell, timeCell] = cells.get(job.id);
    setChildren(stateCell, buildStatusCell(job));
    setChildren(timeCell, formatDuration(job.timings.total));
  };
  const registerRow = (job) => {
    cells.set(job.id, [h("div"), h("span")]);
    update(job);
    return cells.get(job.id)[0];
  };
  const columns = [
    [
      "Predicts",
      ({ id, spec }) =>
        buildRowLink(encodePath`#/jobs/${id}`, formatTitle(spec), buildDatasetName(spec.dataset)),
    ],
    ["Status", registerRow],
    ["Kernels", ({ spec }) => formatKernels(spec), "wide"],
    ["By", (job) => job.submitted_by, "wide"],
    ["Took", ({ id }) => cells.get(id)[1], "number"],
    ["Submitted", (job) => buildTimestamp(job.created_at), "number wide"],
  ];
  const list = await loadPagedTable("Jobs", columns, "jobs", { status: filter }, firstPage);
  const datasetsLink = h("a.button.primary", { href: "#/datasets" }, "Pick a dataset");
  const emptyState = filter
    ? buildEmptyState("activity", `No ${filter} jobs`, "Choose another status to see the rest.")
    : buildEmptyState(
        "activity",
        "No jobs yet",
        "A job trains a model on one of your datasets.",
        datasetsLink,
      );
  return { nodes: list ?? emptyState, update, has: ({ id }) => cells.has(id) };
}

export async function loadJobsPage({ query, signal }) {
  const filter = query.get("status") ?? "";
  const fetchPage = () => getJson("jobs", { limit: PAGE_SIZE, status: filter });
  let page = await fetchPage();
  let table = await loadJobTable(filter, page);
  const container = buildListCard(table.nodes);

  const pollJobs = async () => {
    while ((await sleep(POLL_SECONDS), !signal.aborted)) {
      if (document.hidden) continue;
      const previousPage = page;
      page = await fetchPage().catch(() => previousPage);
      if (page.items.length === previousPage.items.length && page.items.every(table.has))
        page.items.forEach(table.update);
      else setChildren(container, (table = await loadJobTable(filter, page)).nodes);
    }
  };
  pollJobs();

  const onchange = ({ target }) => navigate(encodePath`#/jobs?status=${target.value}`);
  const picker = buildSelect([["", "All"], ...STATUSES.map((name) => [name, formatName(name)])], {
    value: filter,
    onchange,
  });
  return [
    buildPageHeader("Jobs", {
      description: "Training runs, newest first.",
      actions: buildField("Status", picker),
    }),
    container,
  ];
}
