// The signed-in caller, and the storage of its API key.

import { ROOT, credentials, requestJson } from "./api.js";
import { encodePath } from "./dom.js";

// Servers under different path prefixes share the origin's storage, so the key includes the prefix.
const STORAGE_KEY = `kernmill.session${ROOT.pathname.slice(0, -1)}`;
const ROLES = ["predict", "train", "admin"];

export const session = { caller: null };

export const hasRole = (role) => ROLES.indexOf(session.caller.role) >= ROLES.indexOf(role);

const loadCredentials = () =>
  JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? localStorage.getItem(STORAGE_KEY));

function clearCredentials() {
  for (const storage of [sessionStorage, localStorage]) storage.removeItem(STORAGE_KEY);
}

function saveCredentials(storage, entry) {
  clearCredentials();
  storage.setItem(STORAGE_KEY, JSON.stringify(entry));
}

/** Revokes the stored key if a sign-in link created it and its role permits revocation. */
async function revokeLinkKey() {
  const { key, revocable } = loadCredentials() ?? {};
  if (revocable)
    await requestJson("DELETE", encodePath`keys/${revocable}`, { key }).catch(() => {});
}

async function redeemLink() {
  const code = location.hash.match(/^#code=([\w-]*)/)?.[1];
  if (code === undefined) return;
  history.replaceState(null, "", "#/");
  const { id, key, role } = await requestJson("POST", "sign-in", { key: code });
  await revokeLinkKey();
  saveCredentials(localStorage, { key, revocable: role === "admin" && id });
}

/** Signs in with a link's code or the stored key. Returns the error if that fails. */
export async function restoreSession() {
  const linkError = await redeemLink().catch((error) => error);
  credentials.key = loadCredentials()?.key;
  if (!credentials.key) return linkError;
  try {
    session.caller = await requestJson("GET", "caller");
    credentials.onUnauthorized = () => location.reload();
  } catch (error) {
    if (error.status === 401) clearCredentials();
    return linkError ?? error;
  }
}

export async function signIn(key, remember) {
  await requestJson("GET", "caller", { key });
  saveCredentials(remember ? localStorage : sessionStorage, { key });
  location.reload();
}

export async function signOut() {
  await revokeLinkKey();
  clearCredentials();
  location.reload();
}
