"""The real command on its own Ray."""

import pytest

from tests.service.support import Scrape, client, lines, model_file
from tests.support.allowance import Allowance, until_saved
from tests.support.jobs import assert_gone, family_of, is_alive, make_job, wait_for
from tests.support.service import start_service

pytestmark = pytest.mark.slow


def replicas_of(process):
    return [one for one in family_of(process) if is_alive(one) and "ray::MapWorker" in one.name()]


def test_on_a_bucket_a_kill_loses_nothing_and_idle_engines_go(tmp_path, server, minio, bucket):
    engine = {"type": "openai", "base_url": server.url, "max_concurrency": 8, "keep_warm_s": 1}
    file = model_file(tmp_path, engine=engine, output={"storage_options": minio})
    process, port = start_service(file, "--state", f"{bucket}/state")
    assert not replicas_of(process)
    mine, allowance = client(port), Allowance(server)
    allowance.grant(50)
    # The first is over a megabyte, so Ray's readers take it.
    running = mine.create(lines(150, user="x" * 7000))
    mine.until(running, lambda batch: batch.request_counts.completed)
    output = {"path": f"{bucket}/state/batches/{running.id}", "storage_options": minio}
    until_saved(process, make_job(tmp_path, output=output), 50)
    batches = {running.id: ("p", 150)} | {mine.create(lines(5, t)).id: (t, 5) for t in "abc"}
    family = family_of(process)
    process.kill()
    process.wait()
    assert_gone(family)

    allowance.release()
    process, port = start_service(file, "--state", f"{bucket}/state")
    listed = list((mine := client(port)).batches.list(limit=2))
    assert [batch.id for batch in listed] == [*batches][::-1]
    for batch in listed:
        tag, count = batches[batch.id]
        assert mine.answers(mine.until(batch)) == [
            (f"{tag}{n}", f"re: {tag}{n}") for n in range(count)
        ]
    assert server.seen.total() <= 165 + 8  # those in flight went twice
    wait_for(lambda: not replicas_of(process), 60)
    scrape = Scrape(port)
    assert (scrape("requests_total"), scrape.engine_state) == (165, "unloaded")
    assert scrape("stored_bytes") == sum(file.bytes for file in mine.files.list())
    assert mine.until(mine.create(lines(1))).status == "completed"
    family = family_of(process)
    process.terminate()
    assert process.wait(60) == 0
    assert_gone(family)
