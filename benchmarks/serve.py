"""Measures `batchgen serve`: a small batch, many at once, a large upload, and a long history."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import msgspec

from batchgen.service.documents import Batch, new_id
from benchmarks import measure
from tests.service.support import ADMIN_KEY, CHAT, as_file, client, line, lines, model_file
from tests.support.jobs import job_file, write_jsonl
from tests.support.service import start_service

_INSTANT = {"type": "benchmarks.simulated:Instant"}
_SLOTS, _LATENCY_S = 64, 0.2


@contextmanager
def _service(folder, name, engine):
    (folder := folder / name).mkdir(exist_ok=True)
    process, port = start_service(model_file(folder, engine=engine), "--state", folder / "state")
    try:
        yield process, client(port)
    finally:
        process.terminate()
        process.wait()


def _seconds(mine, requests_by_batch):
    """Times from the first create to the last completion. The files are uploaded before."""
    files = [mine.files.create(file=as_file(one), purpose="batch") for one in requests_by_batch]

    def create(file):
        return mine.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")

    began = time.monotonic()
    with ThreadPoolExecutor(8) as pool:
        batches = list(pool.map(create, files))
    assert all(mine.until(batch).request_counts.failed == 0 for batch in batches)
    return time.monotonic() - began


def small(folder, runs):
    with _service(folder, "small", _INSTANT) as (process, mine):
        _, *warm = (_seconds(mine, [lines(10)]) for _ in range(runs + 1))
        print(f"10 requests on a warm instant engine: {statistics.median(warm):.2f} s", flush=True)
        blocks = (b"x" * (1 << 20) for _ in range(2000))
        head = b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
        head += b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'
        body = (piece for part in ([head], blocks, [b"\r\n--b--\r\n"]) for piece in part)
        headers = mine.auth_headers | {"Content-Type": "multipart/form-data; boundary=b"}
        reply = httpx.post(f"{mine.base_url}files", content=body, headers=headers, timeout=600)
        with open(f"/proc/{process.pid}/status") as status:
            (peak,) = (int(row.split()[1]) >> 10 for row in status if row.startswith("VmHWM"))
        print(
            f"An upload of {reply.json()['bytes'] / 1e9:.1f} GB: a peak of {peak} MiB", flush=True
        )


def many(folder, runs):
    requests = [line(str(n), f"{n} takes {_LATENCY_S}") for n in range(10_000)]
    write_jsonl(folder / "in/a.jsonl", requests)
    for run in range(runs):
        (starts := folder / f"starts-{run}").mkdir()
        engine = {"type": "benchmarks.simulated:Sleeping", "max_concurrency": _SLOTS}
        job = job_file(folder, engine=engine | {"args": {"starts": str(starts)}}, output=f"o{run}")
        done = measure.submit(job)
        submit_s = done.time_of("last_answer_at") - done.time_of("first_request_at")
        (starts / "0").unlink()
        with _service(folder, f"many-{run}", engine | {"args": {"starts": str(starts)}}) as (
            _,
            mine,
        ):
            _seconds(mine, [requests[:1]])
            one_s = _seconds(mine, [requests])
            many_s = _seconds(mine, [requests[n : n + 50] for n in range(0, len(requests), 50)])
        print(
            f"{_SLOTS} slots of {_LATENCY_S} s. submit: {submit_s:.1f} s. "
            f"One batch: {one_s:.1f} s, {submit_s / one_s:.2f} of that rate. "
            f"200 batches: {many_s:.1f} s, {one_s / many_s:.2f} of one batch's rate",
            flush=True,
        )


def history(folder):
    for count in (100, 10_000):
        (ended := folder / f"history-{count}/state/ended/search").mkdir(parents=True)
        (ended.parents[1] / "_state").mkdir()
        for _ in range(count):
            batch = Batch(new_id("batch_"), "search", CHAT, "file", 0, 0, 0, status="completed")
            (ended / f"{batch.id}.json").write_bytes(msgspec.json.encode(batch))
        for start in ("the first start, which counts them,", "the next start"):
            began = time.monotonic()
            with _service(folder, f"history-{count}", _INSTANT) as (_, mine):
                mine.batches.list()
                start_s = time.monotonic() - began
                page_ms = _median_ms(mine.batches.list)
                with httpx.Client(headers={"Authorization": f"Bearer {ADMIN_KEY}"}) as admin:
                    scrape_ms = _median_ms(admin.get, str(mine.base_url.join("/metrics")))
            print(
                f"{count:,} stored batches: {start} takes {start_s:.1f} s, "
                f"a page {page_ms:.0f} ms, and a scrape {scrape_ms:.0f} ms"
            )


def _median_ms(call, *arguments):
    seconds = []
    for _ in range(9):
        began = time.monotonic()
        call(*arguments)
        seconds.append(time.monotonic() - began)
    return 1000 * statistics.median(seconds)
