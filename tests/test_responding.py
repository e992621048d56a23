import asyncio
import json
from types import SimpleNamespace

from gateway.replies.events import Finish, Text, Usage
from gateway.routes import responding
from gateway.routes.chat import Chat
from gateway.routes.parameters import GenerationBody
from swarm_core.errors import UnavailableError
from swarm_core.tasks import within


async def stream(events, sent):
    async def send(message):
        sent.extend([message["body"].decode()[6:]] if "body" in message else [])

    dialect = Chat(SimpleNamespace(id="m"), GenerationBody(stream=True), 1)
    await responding.respond(dialect, events, stream=True)({}, asyncio.Event().wait, send)


async def test_a_slow_stream_is_kept_alive_with_empty_deltas(monkeypatch):
    monkeypatch.setattr(responding, "KEEP_ALIVE_S", 0.01)
    sent = []

    async def events():
        while len(sent) < 3:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        yield 0, Finish("stop", Usage())

    await within(30, stream(events(), sent))
    assert [json.loads(data)["choices"][0]["delta"] for data in sent[1:3]] == [{"content": ""}] * 2
    assert sent[-1] == "[DONE]\n\n"


async def test_a_failure_after_the_headers_is_one_error_event():
    async def events():
        yield 0, Text("line\u2028break")
        raise UnavailableError("No server holds blocks 1:2")

    await stream(events(), sent := [])
    assert len(sent) == 3
    assert sent[1].isascii()
    assert json.loads(sent[2]) == {
        "error": {
            "message": "No server holds blocks 1:2",
            "type": "server_error",
            "param": None,
            "code": "model_unavailable",
        }
    }
