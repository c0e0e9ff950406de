"""An engine that needs its GPU to itself. Run as a program, it is batchgen with two sharers."""

import os
from dataclasses import replace

from batchgen.engines import Misconfigured
from batchgen.launch.session import Session
from tests.support.engines import Segfaulting
from tests.support.server import answer, prompt_of

_real_pool_spec = Session.pool_spec


class Unshareable(Segfaulting):
    """Answers with the variable of its environment that the prompt names."""

    async def start(self):
        if self.config.engine.sharers > 1:
            raise Misconfigured("The cache has too few blocks.")

    async def send(self, request):
        await super().send(request)
        return answer(request.body, os.environ.get(prompt_of(request.body), "unset"))


def _shared_pool_spec(session, job, revision, next_job=None):
    """Gives what the checks would on a large GPU."""
    pool_spec = _real_pool_spec(session, job, revision, next_job)
    engine = job.engine.model_copy(update={"replicas_per_gpu": 2})
    half = {"GPU": pool_spec.placement.gpus / 2}
    placement = replace(
        pool_spec.placement, replicas=2, room=2, resources=half, unshared=pool_spec.placement
    )
    return replace(pool_spec, context=pool_spec.context.with_engine(engine), placement=placement)


if __name__ == "__main__":
    from batchgen.cli.main import main

    Session.pool_spec = _shared_pool_spec
    main()
