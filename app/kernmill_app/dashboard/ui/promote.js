// The dialog that moves an alias to a model.

import { getAllItems, requestJson } from "../lib/api.js";
import { encodePath, h, navigate, setChildren } from "../lib/dom.js";
import { formatTitle, shortenId } from "../lib/format.js";
import { hasRole } from "../lib/session.js";
import { buildAutocomplete, buildButton, buildField, showToast } from "./controls.js";
import { openDialog } from "./dialog.js";
import { buildShortId } from "./links.js";

async function openPromoteDialog(model) {
  const modelsByAlias = new Map(
    (await getAllItems("aliases")).map((alias) => [alias.name, alias.model]),
  );
  const hint = h(
    "span",
    { ariaLive: "polite" },
    "Callers predict with this name, whichever model is behind it.",
  );
  const updateHint = () => {
    const currentModel = modelsByAlias.get(nameInput.value);
    if (!currentModel) setChildren(hint, "This makes a new alias.");
    else if (currentModel === model.id) setChildren(hint, "It already points at this model.");
    else
      setChildren(
        hint,
        "This replaces model ",
        buildShortId(currentModel),
        " at once. You can roll it back.",
      );
  };
  const nameInput = buildAutocomplete([...modelsByAlias.keys()], {
    required: true,
    placeholder: "production",
    pattern: "[A-Za-z0-9][A-Za-z0-9._\\-]*",
    title: "Letters, digits, dots, dashes and underscores",
    oninput: updateHint,
  });
  const onConfirm = async () => {
    // With `expected`, the server rejects the move if the alias changed after the dialog opened.
    const body = { model: model.id, expected: modelsByAlias.get(nameInput.value) ?? "" };
    await requestJson("PUT", encodePath`aliases/${nameInput.value}`, { body });
    showToast("good", `${nameInput.value} now serves model ${shortenId(model.id)}.`);
    navigate(encodePath`#/aliases/${nameInput.value}`);
  };
  const summary = h(
    "p",
    "Serve ",
    h("strong", formatTitle(model.spec)),
    " ",
    buildShortId(model.id),
    " under an alias.",
  );
  openDialog("Promote this model", [summary, buildField("Alias", nameInput, hint)], {
    action: "Promote",
    onConfirm,
  });
}

export const buildPromoteButton = (model, tone) =>
  hasRole("train") && buildButton("Promote", () => openPromoteDialog(model), { icon: "tag", tone });
