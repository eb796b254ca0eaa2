// The REST API client. No other module of the dashboard sends API requests.

// Relative to this file, so that a proxy can serve the application under a path prefix.
export const ROOT = new URL("../../", import.meta.url);

export const credentials = { key: null, onUnauthorized() {} };

/** An RFC 9457 problem document, as an error. */
class ApiError extends Error {
  constructor({ detail, status, code, field }) {
    super(detail);
    Object.assign(this, { status, code, field });
  }
}

const createUnreachableError = () =>
  new ApiError({ code: "unreachable", detail: "The server does not answer. Is it still running?" });

function parseErrorResponse(status, text) {
  if (status === 401) credentials.onUnauthorized();
  const fallback = { status, detail: `The request failed with status ${status}.` };
  try {
    return new ApiError({ ...fallback, ...JSON.parse(text) });
  } catch {
    return new ApiError(fallback); // A proxy's own error page.
  }
}

export function buildUrl(route, query = {}) {
  const url = new URL(`v1/${route}`, ROOT);
  for (const [name, value] of Object.entries(query)) {
    if (value != null && value !== "") url.searchParams.set(name, value);
  }
  return url;
}

async function sendRequest(
  method,
  route,
  { query, body, file, signal, key = credentials.key } = {},
) {
  const headers = new Headers({ Authorization: `Bearer ${key}` });
  if (body) headers.set("Content-Type", "application/json");
  const options = { method, headers, signal, body: body ? JSON.stringify(body) : file };
  const response = await fetch(buildUrl(route, query), options).catch(() =>
    Promise.reject(createUnreachableError()),
  );
  if (!response.ok) throw parseErrorResponse(response.status, await response.text());
  return response;
}

export async function requestJson(method, route, options) {
  const response = await sendRequest(method, route, options);
  return response.status === 204 ? null : response.json();
}

export const getJson = (route, query) => requestJson("GET", route, { query });
export const postJson = (route, body, query) => requestJson("POST", route, { body, query });

let cachedChoices = null;

/** The server's `metrics`, `kernels`, `scales` and `formats`. */
export async function getChoices() {
  return (cachedChoices ??= await getJson("choices"));
}

/** Fetches every item of a paginated list, with `limit` items per request. */
export async function getAllItems(route, limit = 1000, cursor = null) {
  const { items, next } = await getJson(route, { limit, cursor });
  return next ? items.concat(await getAllItems(route, limit, next)) : items;
}

/** Uploads `file` with XMLHttpRequest, because `fetch` does not report upload progress. */
export function uploadFile(route, file, query, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", buildUrl(route, { name: file.name, ...query }));
    request.setRequestHeader("Authorization", `Bearer ${credentials.key}`);
    request.setRequestHeader("Content-Type", "application/octet-stream");
    request.upload.onprogress = (event) => onProgress?.(event.loaded / event.total);
    request.onerror = () => reject(createUnreachableError());
    request.onload = () => {
      const { status, responseText } = request;
      if (status < 300) resolve(JSON.parse(responseText));
      else reject(parseErrorResponse(status, responseText));
    };
    request.send(file);
  });
}

/** Saves the response as `filename` and returns its headers. Uses POST if `options.file` is set. */
export async function downloadFile(route, filename, options) {
  const response = await sendRequest(options.file ? "POST" : "GET", route, options);
  const href = URL.createObjectURL(await response.blob());
  Object.assign(document.createElement("a"), { href, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
  return response.headers;
}

/** Yields the data of each server-sent event. `EventSource` cannot send an Authorization header. */
export async function* streamEvents(route, signal) {
  const response = await sendRequest("GET", route, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let partialLine = "", chunk; !(chunk = await reader.read()).done;) {
    const lines = (partialLine + chunk.value).split("\n");
    partialLine = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}
