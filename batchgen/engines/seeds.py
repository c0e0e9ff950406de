"""Gives each start of an engine a seed of its own. vLLM would start every one from 0."""

import hashlib
import json
import secrets

from batchgen.engines import vllm_command
from batchgen.spec.fingerprint import fingerprint
from batchgen.spec.job import Job

_SEED_COUNT = 1 << 32  # numpy, which vLLM seeds, takes no more


def random_seed() -> int:
    return secrets.randbelow(_SEED_COUNT)


def chosen_seed(job: Job) -> str | None:
    """Returns the seed that the user set, if there is one."""
    if job.engine.command:
        return vllm_command.seed_in(job.engine.command)
    seed = job.engine.args.get("seed")
    return None if seed is None else str(seed)


def derived_seed(job: Job, start: tuple[int, ...]) -> int:
    """Turns the user's seed into the seed of one start. `start` differs for each start of a job.

    An engine may go on to serve another job, whose own starts must not repeat this seed. So the
    seed also depends on the `request` section, which differs between a chain's steps, and on the
    output path if the job leaves its engine warm.
    """
    request = {key: value for key, value in fingerprint(job).items() if key.startswith("request.")}
    output = job.output.path if job.engine.keep_warm_s else None
    text = json.dumps([chosen_seed(job), start, request, output], sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()) % _SEED_COUNT
