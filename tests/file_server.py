"""A server on this machine that publishes files, and fails as its `fault` says."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        fault = self.server.fault
        self.server.requests += 1
        body = b"<html>Sign in</html>" if fault == "html" else self.server.files[self.path.lstrip("/")]
        self.send_response(403 if fault == "forbidden" else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[:9] if fault in ("cut", "stall") else body)
        if fault == "stall":
            self.server.released.wait(10)

    def log_message(self, *args):
        pass


@contextmanager
def serving(files, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.fault, server.requests, server.released, server.files = None, 0, threading.Event(), files
        server.url = f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.released.set()
            server.shutdown()
