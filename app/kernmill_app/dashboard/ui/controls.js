// Buttons, fields and forms, with their busy and error states.

import { generateId, h, setChildren } from "../lib/dom.js";
import { buildIcon, buildNotice, renderInlineCode } from "./blocks.js";

const TOAST_SECONDS = 6;

export function showToast(tone, text) {
  const node = buildNotice(tone, renderInlineCode(text));
  // A modal dialog covers the rest of the page.
  const modal = tone === "bad" && document.querySelector("dialog[open] .optional");
  (modal || document.querySelector(".toasts")).append(node);
  setTimeout(() => node.remove(), 1000 * TOAST_SECONDS);
}

/** Runs `action` unless `control` is busy. Uses aria-busy, because disabling would drop focus. */
async function runUnlessBusy(control, action, onError) {
  if (control.ariaBusy === "true") return;
  control.ariaBusy = "true";
  try {
    await action();
  } catch (error) {
    onError(error);
  } finally {
    control.ariaBusy = "false";
  }
}

/** With `iconOnly`, the text is its tooltip and its accessible name. */
export function buildButton(text, onPress, { icon: iconName, tone = "plain", iconOnly } = {}) {
  const onclick = () => runUnlessBusy(node, onPress, (error) => showToast("bad", error.message));
  const properties = {
    type: "button",
    onclick,
    title: iconOnly && text,
    ariaLabel: iconOnly && text,
  };
  const kind = iconOnly ? "quiet" : tone;
  const node = h(
    `button.button.${kind}`,
    properties,
    iconName && buildIcon(iconName),
    !iconOnly && text,
  );
  return node;
}

export const buildSubmitButton = (text, tone = "primary") =>
  h(`button.button.${tone}`, { type: "submit" }, text);

/** An error from `onSubmit` is shown above the last child, and focuses the field that it names. */
export function buildForm(onSubmit, ...children) {
  const errorContainer = h("div.optional");
  const node = h("form.stack", children.slice(0, -1), errorContainer, children.at(-1));
  const showError = (error) => {
    setChildren(errorContainer, buildNotice("bad", renderInlineCode(error.message)));
    const control = error.field && node.elements.namedItem(error.field);
    if (!control?.focus) return;
    control.closest("details")?.setAttribute("open", "");
    control.ariaInvalid = "true";
    control.focus();
  };
  node.addEventListener("input", ({ target }) => {
    target.ariaInvalid = null;
    setChildren(errorContainer);
  });
  // The browser cannot focus an invalid field inside a closed details element.
  const expandParent = ({ target }) => target.closest("details")?.setAttribute("open", "");
  node.addEventListener("invalid", expandParent, { capture: true });
  node.onsubmit = (event) => {
    event.preventDefault();
    setChildren(errorContainer);
    runUnlessBusy(node, onSubmit, showError);
  };
  return node;
}

export function buildField(label, control, hint) {
  control.id = generateId();
  const note = hint && h("small", { id: generateId() }, hint);
  if (note) control.setAttribute("aria-describedby", note.id);
  return h(
    "div.field",
    h("label", { htmlFor: control.id }, label),
    control,
    note,
    control.suggestions,
  );
}

/** Options are [value, text] pairs, or values that are their own text. */
export function buildSelect(options, properties = {}) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h(
    "select",
    properties,
    pairs.map(([value, text]) => h("option", { value }, String(text))),
  );
}

/** Builds a text input that suggests `values`. `buildField` inserts its datalist. */
export function buildAutocomplete(values, properties) {
  const suggestions = h(
    "datalist",
    { id: generateId() },
    values.map((value) => h("option", { value })),
  );
  return h("input", { list: suggestions.id, autocomplete: "off", suggestions, ...properties });
}

/** Builds text with a copy button. The result's `text` property is the element with the text. */
export function buildCopyableText(content, name) {
  const text = h("pre", { tabIndex: 0, role: "region", ariaLabel: name }, content);
  const copy = async () => {
    // The Clipboard API is available only in secure contexts: HTTPS and localhost.
    if (!navigator.clipboard) return getSelection().selectAllChildren(text);
    await navigator.clipboard.writeText(text.textContent);
    showToast("good", "Copied.");
  };
  return h(
    "div.copyable",
    { text },
    text,
    buildButton("Copy", copy, { icon: "copy", iconOnly: true }),
  );
}

/** `options` are [value, title, description]. The first is initially checked. */
export function buildRadioGroup(legend, name, options) {
  const buildOption = ([value, title, description], index) =>
    h(
      "label.choice",
      h("input", { type: "radio", name, value, checked: !index }),
      h("strong", title),
      h("small", description),
    );
  return h("fieldset", h("legend", legend), h("div.choices", options.map(buildOption)));
}

/** The result's `matchesQuery(text)` tests whether `text` contains the query, ignoring case. */
export function buildSearchBox(name, oninput) {
  const matchesQuery = (text) => text.toLowerCase().includes(node.value.toLowerCase());
  const node = h("input.search", {
    type: "search",
    placeholder: name,
    ariaLabel: name,
    oninput,
    matchesQuery,
  });
  return node;
}

/** Returns the non-empty values of the named controls in `element`, keyed by name. */
export function readFormValues(element) {
  const controls = [...element.querySelectorAll("[name]:not([type=radio]), :checked[name]")];
  return Object.fromEntries(
    controls.filter(({ value }) => value).map(({ name, value }) => [name, value]),
  );
}
