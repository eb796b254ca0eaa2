// The application shell: navigation, the theme switch and sign-out.

import { ROOT } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { hasRole, session, signOut } from "../lib/session.js";
import { buildIcon } from "./blocks.js";
import { repaintCharts } from "./chart.js";
import { buildButton } from "./controls.js";

const SECTIONS = [
  ["datasets", "Datasets", "table-2", "train"],
  ["jobs", "Jobs", "activity", "train"],
  ["models", "Models", "box", "predict"],
  ["aliases", "Aliases", "tag", "predict"],
  ["keys", "Keys", "key-round", "admin"],
];

export const buildLogo = () => h("img", { src: new URL("../logo.svg", import.meta.url), alt: "" });

function switchTheme() {
  const { dataset } = document.documentElement;
  const systemTheme = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const oppositeTheme = systemTheme === "dark" ? "light" : "dark";
  dataset.theme = dataset.theme === oppositeTheme ? "system" : oppositeTheme;
  localStorage.setItem("kernmill.theme", dataset.theme);
  repaintCharts();
}

export function buildShell() {
  const main = h("main", { tabIndex: -1 });
  const links = SECTIONS.filter(([, , , role]) => hasRole(role)).map(([section, text, name]) =>
    h("a", { href: `#/${section}`, section }, buildIcon(name), text),
  );
  const docs = { href: new URL("docs", ROOT), target: "_blank", title: "API reference" };
  const { name, role } = session.caller;
  const account = h(
    "div.account",
    h("div.who", h("strong", { title: name }, name), h("small", `${role} key`)),
    h("a.button.quiet", { ...docs, ariaLabel: docs.title }, buildIcon("book-open")),
    buildButton("Switch between light and dark", switchTheme, { icon: "sun-moon", iconOnly: true }),
    buildButton("Sign out", signOut, { icon: "log-out", iconOnly: true }),
  );
  const brand = h("a.brand", { href: "#/" }, buildLogo(), "Kernmill");
  const nodes = [
    h("button.button.skip", { onclick: () => main.focus() }, "Skip to the content"),
    h(
      "div.frame",
      h("header.sidebar", brand, h("nav", { ariaLabel: "Sections" }, links), account),
      main,
    ),
    h("div.toasts", { role: "status" }),
  ];
  const setCurrentSection = (section) =>
    links.forEach((link) => (link.ariaCurrent = link.section === section ? "page" : null));
  return { nodes, main, setCurrentSection };
}
