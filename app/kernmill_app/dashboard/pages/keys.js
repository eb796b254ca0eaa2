// Creates and revokes API keys.

import { postJson, requestJson } from "../lib/api.js";
import { encodePath, h, navigate } from "../lib/dom.js";
import { formatName } from "../lib/format.js";
import { session } from "../lib/session.js";
import {
  buildBadge,
  buildEmptyState,
  buildListCard,
  buildPageHeader,
  buildTimestamp,
  renderInlineCode,
} from "../ui/blocks.js";
import {
  buildButton,
  buildCopyableText,
  buildField,
  buildRadioGroup,
  readFormValues,
} from "../ui/controls.js";
import { buildDeleteButton, openDialog } from "../ui/dialog.js";
import { loadPagedTable } from "../ui/table.js";

const ROLES = [
  ["predict", "Predict", "Predict, and read models and aliases."],
  ["train", "Train", "Also upload, train, promote and delete."],
  ["admin", "Admin", "Also manage keys."],
];

function openCreateKeyDialog() {
  const name = h("input", {
    name: "name",
    required: true,
    maxLength: 200,
    placeholder: "Who or what will use it",
  });
  const fields = h("div.stack", buildField("Name", name), buildRadioGroup("Role", "role", ROLES));
  const onConfirm = async () => {
    const { key } = await postJson("keys", readFormValues(fields));
    const content = [
      h("p", "Copy it now. It cannot be shown again."),
      buildCopyableText(key, "The new key"),
    ];
    openDialog("Your new key", content, { onClose: () => navigate() });
  };
  openDialog("Make a key", fields, { action: "Make key", onConfirm });
}

const isCurrentKey = (key) => key.id === session.caller.id;

function buildRevokeButton(key) {
  const revokeKey = async () => {
    await requestJson("DELETE", encodePath`keys/${key.id}`);
    if (isCurrentKey(key)) location.reload();
    else navigate();
  };
  const consequence = isCurrentKey(key)
    ? "You are signed in with this key, and will be signed out."
    : "Whatever uses it is refused within a second.";
  return buildDeleteButton(`Revoke ${key.name}`, consequence, revokeKey, "Revoke");
}

const COLUMNS = [
  [
    "Name",
    (key) => [h("strong", key.name), " ", isCurrentKey(key) && buildBadge("In use here", "accent")],
  ],
  ["Role", ({ role }) => formatName(role)],
  ["Created", (key) => buildTimestamp(key.created_at), "number wide"],
  [h("span.unseen", "Revoke"), buildRevokeButton, "fit"],
];

export async function loadKeysPage() {
  const list = await loadPagedTable("Keys", COLUMNS, "keys");
  const emptyState = buildEmptyState(
    "key-round",
    "No keys yet",
    "Make a key for each person or program that calls the API.",
  );
  const actions = buildButton("Make a key", openCreateKeyDialog, { icon: "plus", tone: "primary" });
  return [
    buildPageHeader("Keys", {
      description: "Give each caller its own key, with the least role that it needs.",
      actions,
    }),
    buildListCard(list ?? emptyState),
    h(
      "small",
      renderInlineCode(
        "The first admin key is not listed. It is `KERNMILL_ADMIN_KEY`, or `admin.key` in the data folder.",
      ),
    ),
  ];
}
