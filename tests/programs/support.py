import textwrap

from batchgen.engines import Engine
from tests.support.jobs import make_job
from tests.support.server import WARM_UP, answer, prompt_of


def program_job(folder, source, records=None, engine=None, **request):
    """`source` defines `main`, from the file's second line."""
    (folder / "mine.py").write_text("import asyncio, os, time, batchgen" + textwrap.dedent(source))
    sections = {"engine": engine, "output": {"path": "out", "max_failed_fraction": 1}}
    return make_job(folder, records, request={"program": "mine:main"} | request, **sections)


class Engines:
    """Is called in place of an engine's class. `reply` may be async, and may give None."""

    def __init__(self, reply=lambda body: None):
        self.bodies, self.starts, self._reply = [], 0, reply

    @property
    def sent(self):
        return [prompt_of(body) for body in self.bodies]

    def __call__(self, config):
        engines = self

        class Noting(Engine):
            async def start(self):
                engines.starts += 1

            async def send(self, request):
                if prompt_of(request.body) == WARM_UP:
                    return answer(request.body)
                engines.bodies.append(request.body)
                found = engines._reply(request.body)
                found = await found if hasattr(found, "__await__") else found
                return found or answer(request.body)

        return Noting(config)
