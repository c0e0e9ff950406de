"""Storage that fails on cue, and a proxy that spoils some requests."""

import http.client
import random
import socket
import struct
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from batchgen.errors import StorageError
from batchgen.storage.base import Entry


class Memory:
    """A store with exact semantics and no latency, so that every crash point can be tried."""

    def __init__(self, objects=None):
        self.objects, self._lock = dict(objects or {}), threading.RLock()

    def files(self, folder, prefix=""):
        with self._lock:
            return [
                self.stat(u) for u in sorted(self.objects) if u.startswith(f"{folder}/{prefix}")
            ]

    def children(self, folder):
        return list({e.url[len(folder) + 1 :].partition("/")[0] for e in self.files(folder)})

    def stat(self, url):
        data, version = self.objects.get(url, (None, None))
        return None if data is None else Entry(url, len(data), version, version)

    def read(self, url, start=0, end=None):
        data, _ = self.objects.get(url, (None, None))
        return None if data is None else data[start:end]

    def put(self, url, data):
        with self._lock:
            self.objects[url] = data, random.randbytes(8).hex()
            return True

    def create(self, url, data):
        with self._lock:
            return url not in self.objects and self.put(url, data)

    def replace(self, url, data, version):
        with self._lock:
            return self.objects.get(url, (None, None))[1] == version and self.put(url, data)

    def delete(self, url):
        with self._lock:
            self.objects.pop(url, None)


class Recording(Memory):
    """Keeps a copy of its objects after each write that changes them."""

    def __init__(self, objects=None):
        super().__init__(objects)
        self.states = []

    def put(self, url, data):
        with self._lock:
            super().put(url, data)
            self.states.append(dict(self.objects))
            return True

    def delete(self, url):
        with self._lock:
            if self.objects.pop(url, None):
                self.states.append(dict(self.objects))


class Faulty:
    """Counts operations. From operation `at` on, its process is as good as dead.

    With `lands`, that operation itself still takes effect. With `frozen` (an Event), the process
    only sleeps until it is set. `lost_replies` is the share of writes that are sent twice.
    """

    def __init__(self, inner, at=None, lands=False, frozen=None, lost_replies=0.0, seed=0):
        self._inner, self._at, self._lands, self._frozen = inner, at, lands, frozen
        self._lost_replies, self._random = lost_replies, random.Random(seed)
        self._lock = threading.Lock()
        self.operations = 0
        self.struck = threading.Event()

    def __getattr__(self, name):
        def operate(*arguments):
            with self._lock:
                number, self.operations = self.operations, self.operations + 1
            if self._at is not None and number >= self._at:
                self.struck.set()
                if self._frozen:
                    self._frozen.wait()
                else:
                    if number == self._at and self._lands:
                        getattr(self._inner, name)(*arguments)
                    raise StorageError("killed")
            if self._random.random() < self._lost_replies:
                getattr(self._inner, name)(*arguments)
            return getattr(self._inner, name)(*arguments)

        return operate


class Proxy(ThreadingHTTPServer):
    """Adds a time in the range `added_s` to each request.

    If it `is_flaky`, one request in ten gets a 503, a reset before it is passed on, or a cut reply.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, upstream, *, is_flaky=False, added_s=(0, 0)):
        self.is_flaky, self.added_s = is_flaky, added_s
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream = upstream.removeprefix("http://")
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.random, self.spoiled, self.is_cut = random.Random(1), 0, False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        pass


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(random.uniform(*self.server.added_s))
        fault = self.server.random.randrange(30) if self.server.is_flaky else 3
        self.server.spoiled += fault < 3
        if fault == 0:
            return self._reply(503, [], b"<Error><Code>SlowDown</Code></Error>")
        if fault == 1 or self.server.is_cut:
            return self._reset()
        upstream = http.client.HTTPConnection(self.server.upstream)
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        return self._reply(reply.status, reply.getheaders(), reply.read(), cut=fault == 2)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = _relay

    def _reply(self, status, headers, body, cut=False):
        if cut and not body:
            return self._reset()
        self.send_response_only(status)
        headers = {k: v for k, v in headers if k.lower() != "transfer-encoding"}
        if self.command != "HEAD" or not headers:
            headers = {k: v for k, v in headers.items() if k.lower() != "content-length"}
            headers["Content-Length"] = len(body)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
        return self._reset() if cut else None

    def _reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True

    def log_message(self, *arguments):
        pass
