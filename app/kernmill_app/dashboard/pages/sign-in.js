// The sign-in form, which replaces every page until there is a valid key.

import { h } from "../lib/dom.js";
import { signIn } from "../lib/session.js";
import { buildNotice, renderInlineCode } from "../ui/blocks.js";
import { buildField, buildForm, buildSubmitButton } from "../ui/controls.js";
import { buildLogo } from "../ui/shell.js";

export function buildSignInPage(error) {
  const key = h("input", {
    type: "password",
    required: true,
    autofocus: true,
    autocomplete: "off",
    // An HTTP header value must be printable ASCII.
    pattern: "\\s*[ -~]+\\s*",
    title: "A key has only ASCII characters",
  });
  const remember = h("input", { type: "checkbox" });
  const fields = buildForm(
    () => signIn(key.value.trim(), remember.checked),
    h("h1", "Sign in"),
    error && buildNotice("warning", renderInlineCode(error.message)),
    buildField("API key", key),
    h("label.check", remember, "Stay signed in on this device"),
    buildSubmitButton("Sign in"),
  );
  const hint = renderInlineCode(
    "No key at hand? On the server, `kernmill dashboard` prints a link that signs in.",
  );
  return h(
    "main.sign-in",
    h("div.brand", buildLogo(), "Kernmill"),
    h("div.card", fields),
    h("small", hint),
  );
}
