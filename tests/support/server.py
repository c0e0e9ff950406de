"""A scriptable OpenAI server. It answers each prompt with "re: <prompt>".

Run as a program, it is a server for `engine.command`: a prompt that holds KILL ends it, one that
holds HANG freezes it, and GPUS is answered with the GPUs that it was given.
"""

import argparse
import asyncio
import os
import threading
import time
from collections import Counter

from aiohttp import web

WARM_UP = "Hi"


def prompt_of(body):
    return (
        body["messages"][-1]["content"]
        if "messages" in body
        else body.get("prompt") or body["input"]
    )


def answer(body, text=None, finish_reason="stop"):
    prompt = prompt_of(body)
    text = f"re: {prompt}" if text is None else text
    reply = {"model": body["model"], "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    if "input" in body:
        inputs = prompt if isinstance(prompt, list) else [prompt]
        vectors = [{"index": n, "embedding": [len(item), 0.5]} for n, item in enumerate(inputs)]
        return reply | {"data": vectors, "usage": {"prompt_tokens": 3}}
    said = (
        {"message": {"role": "assistant", "content": text}}
        if "messages" in body
        else {"text": text}
    )
    return reply | {"choices": [said | {"finish_reason": finish_reason}] * body.get("n", 1)}


def error(status, message, **headers):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


class Server:
    """`script(body, tries)` may return a response or a reply body in place of the usual answer."""

    def __init__(self, port=0):
        self.script = lambda body, tries: None
        self.models = lambda: web.Response(status=404)  # answers GET /v1/models
        self.routes = {}  # by path, what answers a POST's body in place of `script`
        self.delay = 0.0
        self.seen = Counter()
        self.bodies = []
        self.answered = []  # (time, prompt)
        self.headers = {}
        self.in_flight = self.most_in_flight = 0
        self.port = port
        self.start()
        self.url = f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        self._loops = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._loop = self._loops.get_loop()
        self._thread = threading.Thread(target=self._serve, name="server", daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def stop(self):
        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()

    def _serve(self):
        with self._loops:
            self._loop.run_forever()

    async def _start(self):
        app = web.Application(client_max_size=1 << 28)
        app.router.add_post("/{path:.*}", self._handle)
        app.router.add_get("/health", self._health)
        app.router.add_get("/v1/models", self._models)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]

    async def _health(self, request):
        return web.Response()

    async def _models(self, request):
        return self.models()

    async def _handle(self, request):
        body = await request.json()
        if route := self.routes.get(request.path):
            return route(body)
        prompt, self.headers = str(prompt_of(body)), request.headers
        if prompt != WARM_UP:
            self.seen[prompt] += 1
            self.bodies.append(body)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            reply = self.script(body, self.seen[prompt])
            if asyncio.iscoroutine(reply):
                reply = await reply
            if isinstance(reply, web.StreamResponse):
                return reply
            await asyncio.sleep(self.delay)
            self.answered.append((time.time(), prompt))
            return web.json_response(reply or answer(body))
        finally:
            self.in_flight -= 1


def _as_program(body, tries):
    prompt = prompt_of(body)
    if "KILL" in prompt:
        print("RuntimeError: the kernel blew up", flush=True)
        os._exit(7)
    if "HANG" in prompt:
        time.sleep(3600)
    if "GPUS" in prompt:
        return answer(body, f"{os.environ.get('CUDA_VISIBLE_DEVICES')} {os.getpid()}")
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--delay", type=float, default=0)
    options = parser.parse_args()
    server = Server(options.port)
    server.script, server.delay = _as_program, options.delay
    threading.Event().wait()
