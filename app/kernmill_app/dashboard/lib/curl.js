// Formats a request as a curl command for a POSIX shell.

import { buildUrl } from "./api.js";

// Nothing is special inside single quotes but the quote itself.
const quoteForShell = (text) => `'${text.replaceAll("'", "'\\''")}'`;

// Control, zero-width and bidirectional characters, which could alter how the command displays.
const UNSAFE_CHARACTERS = /[\u007f-\u009f\u200b-\u200f\u2028-\u202e\u2066-\u2069]/g;
const escapeCharacter = (character) =>
  `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** The command references the API key through an environment variable, and never contains it. */
export const formatCurlCommand = (route, body) =>
  [
    `curl ${quoteForShell(buildUrl(route).href)}`,
    '-H "Authorization: Bearer $KERNMILL_API_KEY"',
    "-H 'Content-Type: application/json'",
    `-d ${quoteForShell(JSON.stringify(body).replace(UNSAFE_CHARACTERS, escapeCharacter))}`,
  ].join(" \\\n  ");
