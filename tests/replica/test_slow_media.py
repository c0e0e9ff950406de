"""Image hosts that hang or trickle. Only their own records may wait for them."""

import asyncio
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from batchgen.engines import EngineDied
from batchgen.errors import Stopped
from batchgen.sources import media
from batchgen.storage.disk import Disk
from tests.support.in_process import Echo, SharedPool, submit
from tests.support.jobs import make_job, rows_of
from tests.support.server import answer

pytestmark = pytest.mark.usefixtures("virtual_clock")

PNG = b"\x89PNG a cat"


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        host, name = self.server, self.path.rpartition("/")[2]
        with suppress(OSError):
            if name == "hangs":
                host.is_asked.set()
                host.gave_up |= not host.release.wait(50)
            rest = b"Padding: " if name == "trickles-headers" else b"\r\n" + PNG
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + rest)
            while name.startswith("trickles") and not host.release.wait(0.5):
                self.wfile.write(b"a")


class Host(ThreadingHTTPServer):
    request_queue_size = 128
    gave_up = False


@pytest.fixture
def host():
    with Host(("127.0.0.1", 0), Pictures) as server:
        server.release, server.is_asked = threading.Event(), threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.release.set()
        server.shutdown()


def job_of(folder, place, names, **sections):
    records = [{"prompt": f"p{n}", "image": f"{place}/{name}"} for n, name in enumerate(names)]
    source, request = {"path": "in", "media_paths": place}, {"image_field": "image"}
    return make_job(folder, records, input=source, request=request, **sections)


def test_other_records_pass_those_that_hang_and_the_engine_is_left_alone(tmp_path, host):
    stall_s = 4

    class Counting(Echo):
        images = 0

        async def send(self, request):
            self.images += media.has_media(request.body)
            if self.images == 5:
                asyncio.get_running_loop().call_later(3 * stall_s, host.release.set)
            return answer(request.body, "a cat")

        def progress(self):
            return self.images

    sections = {"engine": {"max_concurrency": 2}, "retry": {"stall_timeout_s": stall_s}}
    job = job_of(tmp_path, host.url, ["hangs"] * 40 + ["cat"] * 5, **sections)
    assert submit(job, Counting).engine_restarts == 0 and not host.gave_up
    assert [(row["status"], row["attempts"]) for row in rows_of(job)] == [("ok", 1)] * 45


def test_a_host_that_never_finishes_fails_its_own_records(tmp_path, host, monkeypatch):
    monkeypatch.setattr(media, "PATIENCE_S", 5)
    submit(job := job_of(tmp_path, host.url, ["hangs", "trickles", "trickles-headers"]))
    for row in rows_of(job):
        assert (row["status"], row["attempts"]) == ("failed", 3)
        assert "is too slow" in row["error_message"]


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_stop_does_not_wait_for_a_file(tmp_path, host, monkeypatch, on_disk):
    stat = Disk.stat

    def hanging_stat(self, url):
        if url.endswith("/hangs"):
            host.is_asked.set()
            host.gave_up |= not host.release.wait(20)
        return stat(self, url)

    def stop_once_asked(summary):
        if host.is_asked.is_set() and summary.state == "running":
            raise Stopped(15)

    monkeypatch.setattr(Disk, "stat", hanging_stat)
    with pytest.raises(Stopped):
        submit(
            job_of(tmp_path, str(tmp_path) if on_disk else host.url, ["hangs"]),
            show=stop_once_asked,
        )
    assert not host.gave_up


@pytest.mark.parametrize("replica_deaths", [0, 2])
def test_a_record_with_an_image_that_kills_its_engine_is_found(tmp_path, replica_deaths):
    """After the deaths of replicas, all of the task's records are suspects from the start."""
    deaths_left = [True] * replica_deaths

    class Fragile(Echo):
        async def send(self, request):
            assert not media.has_references(request.body)
            if "'p3'" in str(request.body):
                if deaths_left:
                    deaths_left.pop()
                    pool.kill_replica()
                    await asyncio.Future()
                raise EngineDied("CUDA error")
            return answer(request.body, "a cat")

    for name in "abcde":
        (tmp_path / name).write_bytes(PNG)
    job = job_of(tmp_path, str(tmp_path), "abcdef")
    with SharedPool(job, Fragile) as pool:
        submit(job, pool=pool)
    assert not deaths_left
    codes = [row["error_code"] for row in rows_of(job)]
    assert codes == [None, None, None, "engine_crash", None, "bad_request"]
