// Renders the OpenAPI document with Swagger UI.

import { ROOT } from "./lib/api.js";

const response = await fetch(new URL("openapi.json", ROOT));
// The page's own URL includes any path prefix, whether or not the proxy reports it.
const servers = [{ url: ROOT.href.replace(/\/$/, "") }];

globalThis.SwaggerUIBundle({
  dom_id: "#swagger-ui",
  spec: { ...(await response.json()), servers },
  deepLinking: true,
  validatorUrl: null,
});
