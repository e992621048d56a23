"""A gateway's life: load the models' ends, follow the swarm, serve HTTP."""

import asyncio
import contextlib
import json
import shlex
import socket
from collections.abc import Callable, Iterator

import torch
import uvicorn

from gateway.app import build_app
from gateway.catalog import Catalog
from swarm_core.tasks import first_to_end

MAX_CONNECTIONS = 1024


async def run_gateway(catalog: Catalog, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Runs until it is cancelled. `on_ready` is given some lines for the operator once a model can be served."""
    torch.set_num_threads(1)  # The head has its own threads, and torch's would spin beside them.
    config = uvicorn.Config(
        build_app(catalog), lifespan="off", log_config=None, access_log=False, limit_concurrency=MAX_CONNECTIONS
    )

    async def greet() -> None:
        while not catalog.healthy:  # noqa: ASYNC110 - health is derived from several things
            await asyncio.sleep(0.05)
        on_ready(_greeting(catalog, http_url(listener)))
        await asyncio.Event().wait()

    await first_to_end(catalog.run(), _HttpServer(config).serve([listener]), greet())


def http_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _greeting(catalog: Catalog, url: str) -> str:
    model = next(offer.model for offer in catalog.offers.values() if not offer.engine.missing_blocks)
    if model.template:
        route, question = "chat/completions", {"messages": [{"role": "user", "content": "Why is the sky blue?"}]}
        body = json.dumps({"model": model.id, **question, "temperature": 0.2, "max_tokens": 100})
    else:
        route, body = (
            "completions",
            json.dumps({"model": model.id, "prompt": "The sky is blue because", "max_tokens": 40}),
        )
    key = ' -H "Authorization: Bearer $KEY"' if catalog.settings.api_key else ""
    return f"Ready: {model.id} at {url}/v1\n\n  curl {shlex.quote(f'{url}/v1/{route}')}{key} -d {shlex.quote(body)}\n"


class _HttpServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command handles signals, since it has more to stop than HTTP."""
        yield
