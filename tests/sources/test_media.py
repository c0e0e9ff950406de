"""Images, and the places that records may take them from."""

import asyncio
import base64
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchgen.errors import AccessDeniedError
from batchgen.records import InvalidRecord
from batchgen.sources import media
from batchgen.spec.job import InputSpec
from batchgen.storage.disk import Disk
from tests.support.in_process import Echo, submit
from tests.support.jobs import make_job, rows_of
from tests.support.server import answer

PNG = b"\x89PNG a cat"
DATA_URL = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


class NamesItsImages(Echo):
    async def send(self, request):
        content = request.body["messages"][-1]["content"]
        urls = [part["image_url"]["url"] for part in content if "image_url" in part]
        return answer(request.body, " ".join(urls))


def chat(url):
    part = {"type": "image_url", "image_url": {"url": url}}
    return {"messages": [{"role": "user", "content": [part]}]}


def inlined(url, *places):
    body, spec = chat(url), InputSpec(path="/in", media_paths=list(places))
    media.locate(body, "/in/a.jsonl", spec)
    asyncio.run(media.inline(body, spec))
    return body["messages"][0]["content"][0]["image_url"]["url"]


@pytest.fixture
def pictures(tmp_path):
    for name in ("pictures", "pictures-private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "cat.png").write_bytes(PNG)
    (tmp_path / "pictures/link.png").symlink_to(tmp_path / "pictures-private/cat.png")
    return tmp_path / "pictures"


class Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name = self.path.rpartition("/")[2]
        self.send_response(int(name) if name.isdigit() else 200)
        self.send_header("Location", "/private/cat.png")
        self.send_header("Content-Length", len(PNG) + (name == "cut"))
        self.end_headers()
        self.wfile.write(PNG)


@pytest.fixture
def site():
    with HTTPServer(("127.0.0.1", 0), Pictures) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}/public"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def test_images_reach_the_engine_as_data_and_a_bad_one_spoils_only_its_record(tmp_path, pictures):
    images = [
        "../pictures/cat.png",
        [f"file://{pictures}/cat.png", DATA_URL],
        "../pictures/no",
        None,
    ]
    job = make_job(
        tmp_path,
        [{"prompt": "what?", "image": image} for image in images],
        input={"path": "in", "media_paths": "pictures"},
        request={"image_field": "image"},
    )
    submit(job, NamesItsImages)
    found = [row["error_code"] or row["text"] for row in rows_of(job)]
    assert found == [DATA_URL, f"{DATA_URL} {DATA_URL}", "bad_request", "missing_field"]


def test_image_bytes_in_parquet_need_no_media_paths(tmp_path):
    record = {"prompt": "what?", "image": {"bytes": PNG, "path": "cat.png"}}
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "in")
    submit(job := make_job(tmp_path, request={"image_field": "image"}), NamesItsImages)
    assert rows_of(job)[0]["text"] == DATA_URL


def test_by_default_no_place_is_allowed(tmp_path, pictures, site):
    submit(job := make_job(tmp_path, [chat(f"{pictures}/cat.png"), chat(f"{site.url}/cat.png")]))
    assert ["input.media_paths" in row["error_message"] for row in rows_of(job)] == [True, True]
    assert not site.asked


@pytest.mark.parametrize(
    "way", ["-private/cat.png", "/../pictures-private/cat.png", "/link.png", "/\0"]
)
def test_a_path_cannot_leave_its_folder(pictures, way):
    with pytest.raises(InvalidRecord, match=r"input\.media_paths"):
        inlined(f"{pictures}{way}", str(pictures))


@pytest.mark.parametrize("way", ["-not/cat.png", "/../cat.png", "/%2e%2e/cat.png", "/..\\cat.png"])
def test_a_url_cannot_leave_its_prefix(site, way):
    with pytest.raises(InvalidRecord, match=r"input\.media_paths"):
        inlined(site.url + way, site.url)
    assert not site.asked


def test_a_url_may_hold_spaces_and_accents(site):
    assert inlined(f"{site.url}/é cat.png", site.url) == DATA_URL
    assert site.asked == ["/public/%C3%A9%20cat.png"]


@pytest.mark.parametrize(
    ("name", "error"),
    [("302", InvalidRecord), ("404", InvalidRecord), ("503", OSError), ("cut", OSError)],
)
def test_redirects_are_refused_and_transient_errors_are_left_to_be_retried(site, name, error):
    with pytest.raises(error):
        inlined(f"{site.url}/{name}", site.url)
    assert site.asked == [f"/public/{name}"]


@pytest.mark.parametrize(
    ("denied", "error"), [(["stat"], InvalidRecord), (["stat", "files"], AccessDeniedError)]
)
def test_a_denied_image_is_the_records_fault_unless_its_whole_place_is_denied(
    pictures, monkeypatch, denied, error
):
    def deny(*arguments, **options):
        raise AccessDeniedError("denied")

    for operation in denied:
        monkeypatch.setattr(Disk, operation, deny)
    with pytest.raises(error, match="denied"):
        inlined(f"{pictures}/cat.png", str(pictures))


def test_an_image_over_the_limit_is_refused(pictures, monkeypatch):
    monkeypatch.setattr(media, "MAX_MEDIA_BYTES", 4)
    with pytest.raises(InvalidRecord, match="over the limit"):
        inlined(f"{pictures}/cat.png", str(pictures))
