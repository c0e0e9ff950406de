import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

PATH = "/services/T0/very-secret"


@pytest.fixture
def webhook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            hook.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            time.sleep(hook.delay)
            self.send_response(hook.status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hook:
        hook.posts, hook.status, hook.delay = [], 200, 0
        hook.url = f"http://127.0.0.1:{hook.server_port}{PATH}"
        threading.Thread(target=hook.serve_forever, args=(0.02,), daemon=True).start()
        yield hook
        hook.shutdown()
