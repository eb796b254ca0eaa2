// Modal dialogs. The browser traps the focus, and closes them on Escape.

import { generateId, h } from "../lib/dom.js";
import { buildButton, buildForm, buildSubmitButton } from "./controls.js";

/** If `onConfirm` throws, the dialog stays open and shows the error. Omit it for an alert. */
export function openDialog(title, body, { action = "Done", tone, onConfirm, onClose } = {}) {
  const heading = h("h2", { id: generateId() }, title);
  const confirm = async () => {
    await onConfirm?.();
    node.close();
  };
  const onclose = () => {
    node.remove();
    onClose?.();
  };
  const cancelButton = onConfirm && buildButton("Cancel", () => node.close());
  const node = h(
    "dialog",
    { "aria-labelledby": heading.id, onclose },
    buildForm(
      confirm,
      heading,
      body,
      h("div.actions", cancelButton, buildSubmitButton(action, tone)),
    ),
  );
  document.body.append(node);
  node.showModal();
}

/** Builds a button that asks for confirmation before it calls `onConfirm`. */
export function buildDeleteButton(title, consequence, onConfirm, action = "Delete") {
  const openConfirmation = () =>
    openDialog(`${title}?`, h("p", consequence), { action, tone: "danger", onConfirm });
  return buildButton(title, openConfirmation, { icon: "trash-2", iconOnly: true });
}
