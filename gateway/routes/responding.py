"""Send a reply's events in OpenAI's encoding, streamed or collected. A disconnect cancels the work."""

import asyncio
import json
import secrets
import time
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from gateway.errors import as_api_error
from gateway.replies.events import Events, Finish
from gateway.routes.generation import GenerationBody
from swarm_core.tasks import first_to_end

KEEP_ALIVE_S = 10.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
Json = dict[str, Any]


@dataclass(frozen=True)
class Dialect:
    """How a route wraps its text."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[str], Json]
    delta: Callable[[str], Json]
    opening: Json | None = None


class Reply(Response):
    def __init__(self, dialect: Dialect, model_id: str, body: GenerationBody, events: Events) -> None:
        super().__init__()
        self._dialect, self._body, self._events = dialect, body, events
        self._head: Json = {
            "id": dialect.id_prefix + secrets.token_hex(12),
            "object": dialect.chunk_object if body.stream else dialect.whole_object,
            "created": int(time.time()),
            "model": model_id,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        async with aclosing(self._events):
            await first_to_end(
                self._stream(send) if self._body.stream else self._collect(scope, receive, send), disconnect()
            )

    async def _collect(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces: list[str] = []
        async for event in self._events:
            if isinstance(event, Finish):
                reply = self._object(self._dialect.whole("".join(pieces)), event.reason)
                await JSONResponse({**reply, "usage": event.usage()})(scope, receive, send)
            else:
                pieces.append(event)

    async def _stream(self, send: Send) -> None:
        dialect, with_usage = self._dialect, self._body.stream_options.include_usage
        quiet_since = time.monotonic()

        async def emit(data: Json | str, more: bool = True) -> None:
            nonlocal quiet_since
            quiet_since = time.monotonic()
            # ASCII only: some clients split lines at U+2028 and its like.
            text = data if isinstance(data, str) else json.dumps(data, separators=(",", ":"))
            await send({"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": more})

        async def chunk(choice: Json, reason: str | None = None) -> None:
            await emit(self._object(choice, reason) | ({"usage": None} if with_usage else {}))

        async def keep_alive() -> None:
            # Empty deltas, because SSE comments break several clients.
            while True:
                await asyncio.sleep(quiet_since + KEEP_ALIVE_S - time.monotonic())
                if time.monotonic() - quiet_since >= KEEP_ALIVE_S:
                    await chunk(dialect.delta(""))

        async def relay() -> None:
            async for event in self._events:
                if isinstance(event, Finish):
                    await chunk(dialect.delta(""), event.reason)
                    if with_usage:
                        await emit({**self._head, "choices": [], "usage": event.usage()})
                else:
                    await chunk(dialect.delta(event))

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        if dialect.opening:
            await chunk(dialect.opening)
        try:
            await first_to_end(relay(), keep_alive())
        except Exception as error:
            await emit(as_api_error(error).body(), more=False)
        else:
            await emit("[DONE]", more=False)

    def _object(self, choice: Json, reason: str | None) -> Json:
        return {**self._head, "choices": [{"index": 0, **choice, "logprobs": None, "finish_reason": reason}]}
