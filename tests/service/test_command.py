"""The real command on its own Ray."""

import psutil
import pytest

import batchgen
from tests.service.support import client, line, lines, model_file
from tests.support.jobs import is_alive, wait_for
from tests.support.offline import CHAT_MODEL
from tests.support.service import start_service
from tests.support.shared_engine import LIGHT

pytestmark = pytest.mark.slow


def replicas_of(process):
    family = psutil.Process(process.pid).children(recursive=True)
    return [one for one in family if is_alive(one) and "ray::MapWorker" in one.name()]


def test_on_a_bucket_a_kill_loses_nothing_and_idle_engines_go(tmp_path, server, minio, bucket):
    engine = {"type": "openai", "base_url": server.url, "max_concurrency": 8, "keep_warm_s": 1}
    file = model_file(tmp_path, engine=engine, output={"storage_options": minio})
    process, port = start_service(file, "--state", f"{bucket}/state")
    assert not replicas_of(process)
    server.delay, mine = 0.1, client(port)
    # The first is over a megabyte, so Ray's readers take it.
    running = mine.create(lines(1500, user="x" * 700))
    mine.until(running, lambda batch: batch.request_counts.completed)
    batches = {running.id: ("p", 1500)} | {mine.create(lines(5, t)).id: (t, 5) for t in "abc"}
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_for(lambda: not any(map(is_alive, family)), 30)

    server.delay = 0
    process, port = start_service(file, "--state", f"{bucket}/state")
    listed = list((mine := client(port)).batches.list(limit=2))
    assert [batch.id for batch in listed] == [*batches][::-1]
    for batch in listed:
        tag, count = batches[batch.id]
        assert mine.answers(mine.until(batch)) == [
            (f"{tag}{n}", f"re: {tag}{n}") for n in range(count)
        ]
    assert server.seen.total() < 1515 + 300
    wait_for(lambda: not replicas_of(process), 60)
    assert mine.until(mine.create(lines(1))).status == "completed"
    process.terminate()
    assert process.wait(60) == 0


@pytest.mark.vllm
def test_the_shipped_model_file_serves_real_vllm_and_teams_share_no_prefix(tmp_path):
    arguments = "jobs/serve/smollm.yaml", "--state", tmp_path, "--set=engine.args.dtype=float32"
    process, port = start_service(*arguments, **LIGHT)
    text = "The parcel has not arrived, and nobody answers the telephone. " * 12
    requests = [line("a", text, model=CHAT_MODEL, max_tokens=4, temperature=0)]
    requests.append(line("bad", model=CHAT_MODEL, max_tokens=-1))
    teams = [client(port, team) for team in ("search", "ads", "search")]
    batches = [team.until(team.create(requests)) for team in teams]
    assert [batch.request_counts.to_dict() for batch in batches] == [
        {"total": 2, "completed": 1, "failed": 1}
    ] * 3
    cached = [batch.usage.input_tokens_details.cached_tokens for batch in batches]
    assert cached[:2] == [0, 0] and teams[0].answers(batches[0])[0][1]
    assert batchgen.status(tmp_path / "batches" / batches[1].id).paths.direct == 1
    assert cached[2] > 0
    process.terminate()
    assert process.wait(60) == 0
