// Presentational components that pages share.

import { h, setChildren } from "../lib/dom.js";
import { formatDateTime, formatName, formatRelativeTime } from "../lib/format.js";

export function buildIcon(name) {
  const url = new URL(`../vendor/lucide/${name}.svg`, import.meta.url);
  return h("span.icon", { ariaHidden: "true", style: { "mask-image": `url("${url}")` } });
}

/** `parent` is the [name, href] of the parent page. */
export const buildPageHeader = (title, { parent, badges, description, actions } = {}) =>
  h(
    "header.page-header",
    h(
      "div",
      parent && h("a.parent", { href: parent[1] }, parent[0], buildIcon("chevron-right")),
      h("div.title", h("h1", title), badges),
      description &&
        h(
          "p.about",
          [description]
            .flat()
            .filter(Boolean)
            .map((part) => h("span", part)),
        ),
    ),
    actions && h("div.actions", actions),
  );

export const buildCard = (title, { description, actions } = {}, ...children) =>
  h(
    "section.card",
    h("header", h("div", h("h2", title), description && h("p", description)), actions),
    children,
  );

export const buildListCard = (...children) => h("div.card.list", children);

export const buildSectionHeader = (title, description, actions) =>
  h(
    "header.section-header",
    h("div", h("h2", title), h("p", description)),
    h("div.actions", actions),
  );

export const buildBadge = (text, tone = "plain") => h(`span.badge.${tone}`, text);

const TONES = { succeeded: "good", better: "good", failed: "bad", worse: "bad", running: "busy" };

/** `name` is a job status or a comparison verdict. */
export const buildStatusBadge = (name) => buildBadge(formatName(name), TONES[name]);

export const buildTimestamp = (time) =>
  h("time", { dateTime: time, title: formatDateTime(time) }, formatRelativeTime(time));

const NOTICE_ICONS = {
  info: "info",
  good: "check",
  warning: "triangle-alert",
  bad: "circle-alert",
};

export const buildNotice = (tone, ...children) =>
  h(
    `div.notice.${tone}`,
    { role: tone === "bad" && "alert" },
    buildIcon(NOTICE_ICONS[tone]),
    h("div", children),
  );

/** Renders the backtick-quoted parts of an API message as code elements. */
export const renderInlineCode = (text) =>
  text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));

export const buildWarnings = (texts = []) =>
  texts.length > 0 &&
  buildNotice(
    "warning",
    h(
      "ul",
      texts.map((text) => h("li", renderInlineCode(text))),
    ),
  );

export const buildEmptyState = (iconName, title, text, action) =>
  h("div.empty", h("span.emblem", buildIcon(iconName)), h("h2", title), h("p", text), action);

export function buildErrorState(error, retry) {
  if (!error.code && !error.status) console.error(error);
  const retryButton = h("button.button", { type: "button", onclick: retry }, "Try again");
  const view = buildEmptyState(
    "circle-alert",
    "This could not be loaded",
    renderInlineCode(error.message),
    retryButton,
  );
  return Object.assign(view, { role: "alert" });
}

export const buildSkeleton = () => h("div.skeleton", { role: "status", ariaLabel: "Loading" });

/** Renders the result of async `load`. `reload(...args)` re-renders it; the latest call wins. */
export function buildAsyncView(load, ...initialArgs) {
  const container = h("div.stack", buildSkeleton());
  let latestCallId = 0;
  container.reload = async (...args) => {
    const callId = ++latestCallId;
    container.ariaBusy = "true";
    const loading = new Promise((resolve) => resolve(load(...args)));
    const nodes = await loading.catch((error) =>
      buildErrorState(error, () => container.reload(...args)),
    );
    if (callId === latestCallId) setChildren(container, nodes).ariaBusy = "false";
  };
  container.reload(...initialArgs);
  return container;
}

/** Renders [name, value] pairs, omitting those whose value is null or undefined. */
export const buildDescriptionList = (pairs) =>
  h(
    "dl.facts",
    pairs.map(([name, value]) => value != null && h("div", h("dt", name), h("dd", value))),
  );

export const buildStat = (name, value, note) =>
  h("div.stat", h("span.name", name), h("strong", value), h("span.note", note));

/** A bar from `from` to `to`, on a track that runs from 0 to 1. */
export function buildBar(from, to, tone = "first") {
  const [low, high] = [Math.min(from, to) || 0, Math.max(from, to) || 0];
  const style = { left: `${100 * low}%`, width: `${100 * (high - low)}%` };
  return h("span.bar", { ariaHidden: "true" }, h(`span.${tone}`, { style }));
}

export const buildDisclosure = (summary, ...children) =>
  h("details", h("summary", buildIcon("chevron-right"), summary), h("div.stack", children));
