"""Send a reply's events in a dialect's encoding, streamed or collected. A disconnect cancels the work."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from gateway import metrics
from gateway.errors import ApiError
from gateway.failures import as_api_error
from gateway.replies.events import Choices, Event
from swarm_core.tasks import first_to_end

KEEP_ALIVE_S = 10.0
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
Json = dict[str, Any]


class Dialect(Protocol):
    """Encodes one reply. A message with a `type` is sent as an event of that name."""

    def opening(self) -> Iterable[Json]: ...

    def encode(self, choice: int, event: Event) -> list[Json]:
        """Also remembers the event, for `closing` and `whole`."""

    def idle(self) -> Json:
        """A message that says nothing. SSE comments would break several clients."""

    def closing(self) -> Iterable[Json | str]: ...

    def failure(self, error: ApiError) -> Json: ...

    def whole(self) -> Any:
        """The reply, if it is not streamed."""


def compact(data: Any) -> str:
    """ASCII only: some clients split lines at U+2028 and its like."""
    return json.dumps(data, separators=(",", ":"))


class Later(Response):
    """JSON that takes a while to make."""

    def __init__(self, make: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            await Response(compact(await self._make()), media_type="application/json")(scope, receive, send)

        await first_to_end(answer(), _disconnect(receive))


def respond(dialect: Dialect, choices: Choices, stream: bool) -> Response:
    async def collect() -> Any:
        async with aclosing(choices):
            async for choice, event in choices:
                dialect.encode(choice, event)
        return dialect.whole()

    return _Stream(dialect, choices) if stream else Later(collect)


class _Stream(Response):
    def __init__(self, dialect: Dialect, choices: Choices) -> None:
        super().__init__()
        self._dialect, self._choices = dialect, choices

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._choices):
            await first_to_end(self._stream(send), _disconnect(receive))

    async def _stream(self, send: Send) -> None:
        dialect, quiet_since = self._dialect, time.monotonic()

        async def emit(messages: Iterable[Json | str], more: bool = True) -> None:
            nonlocal quiet_since
            if (text := "".join(map(_frame, messages))) or not more:
                quiet_since = time.monotonic()
                await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            while True:
                await asyncio.sleep(quiet_since + KEEP_ALIVE_S - time.monotonic())
                if time.monotonic() - quiet_since >= KEEP_ALIVE_S:
                    await emit([dialect.idle()])

        async def relay() -> None:
            async for choice, event in self._choices:
                await emit(dialect.encode(choice, event))

        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        await emit(dialect.opening())
        try:
            await first_to_end(relay(), keep_alive())
        except Exception as error:
            failure = as_api_error(error)
            metrics.STREAM_ERRORS.labels(failure.code).inc()
            await emit([dialect.failure(failure)], more=False)
        else:
            await emit(dialect.closing(), more=False)


def _frame(message: Json | str) -> str:
    if isinstance(message, str):
        return f"data: {message}\n\n"
    return (f"event: {message['type']}\n" if "type" in message else "") + f"data: {compact(message)}\n\n"


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
