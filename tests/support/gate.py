"""A proxy that answers some requests itself, as a real cloud would and its emulator does not."""

import http.client
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def gate(url, decide):
    """Yields its address. `decide(request)` may return a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, data = decide(self) or self.passed_on(body)
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(data)} | headers).items():
                if name.lower() not in ("connection", "transfer-encoding"):
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(data * (self.command != "HEAD"))

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = do_CONNECT = answer

        def passed_on(self, body):
            behind = http.client.HTTPConnection(url.removeprefix("http://"))
            behind.request(self.command, self.path, body, dict(self.headers))
            with behind.getresponse() as reply:
                return reply.status, dict(reply.getheaders()), reply.read()

        def handle(self):
            with suppress(ConnectionError):  # the client has gone
                super().handle()

        protocol_version = "HTTP/1.1"

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
