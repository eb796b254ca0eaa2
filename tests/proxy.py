"""A reverse proxy on loopback, which serves one upstream server under a path prefix."""

import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_HOP_BY_HOP_HEADERS = ("connection", "content-length", "transfer-encoding")


@contextmanager
def run_proxy(upstream_url, prefix, reports_prefix=True):
    """Yield the public URL. The proxy strips `prefix`, and rewrites no response."""

    class Handler(BaseHTTPRequestHandler):
        def read_body(self):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))

        def forward_request(self):
            if not f"{self.path}/".startswith(f"{prefix}/"):
                return self.send_error(404)
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            if reports_prefix:
                headers["X-Forwarded-Prefix"] = prefix
            path = self.path.removeprefix(prefix) or "/"
            with closing(HTTPConnection(upstream_url.removeprefix("http://"))) as upstream:
                upstream.request(self.command, path, self.read_body(), headers)
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() not in _HOP_BY_HOP_HEADERS:
                        self.send_header(name, value)
                self.end_headers()
                while chunk := response.read1(1 << 16):
                    self.wfile.write(chunk)

        do_GET = do_POST = do_PUT = do_DELETE = forward_request

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}{prefix}"
        finally:
            proxy.shutdown()
