"""POST /v1/chat/completions."""

import contextlib
from typing import Annotated, Any, Literal

import pydantic_core
from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from gateway.errors import invalid
from gateway.prompts.chat import Message
from gateway.prompts.fitting import refuse_oversized
from gateway.routes.body import Body, read_body
from gateway.routes.generation import GenerationBody, start_reply
from gateway.routes.responding import Dialect, Reply

router = APIRouter()

CHAT = Dialect(
    id_prefix="chatcmpl-",
    whole_object="chat.completion",
    chunk_object="chat.completion.chunk",
    whole=lambda text: {"message": {"role": "assistant", "content": text, "refusal": None}},
    delta=lambda text: {"delta": {"content": text}},
    opening={"delta": {"role": "assistant", "content": ""}},
)


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported, not ' + repr(kind)[:40])
        texts.append(part[kind])
    return "".join(texts)


def _parse_arguments(arguments: Any) -> Any:
    """OpenAI sends JSON text, and templates expect the object."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            return pydantic_core.from_json(arguments.strip() or "{}")
    return arguments


class Function(Body):
    name: str
    arguments: Annotated[Any, BeforeValidator(_parse_arguments)] = {}


class ToolCall(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[str | None, BeforeValidator(_join_parts)] = None
    tool_calls: list[ToolCall] = []

    def for_template(self) -> Message:
        # Templates ask whether a message has the key, not whether the list is empty.
        return self.model_dump(exclude=None if self.tool_calls else {"tool_calls"}) | {"content": self.content or ""}


class ChatBody(GenerationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=8192)


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    body.refuse_unhonoured()
    for index, message in enumerate(body.messages):
        if message.content is None and message.role != "assistant":
            raise invalid(f"messages[{index}].content", f"'messages[{index}].content' is required.")
    offer = request.app.state.catalog.find(body.model)
    model = offer.model
    if model.template is None:
        raise invalid("model", f"{model.id} has no chat template. Use /v1/completions, or an instruction-tuned model.")
    characters = sum(len(message.content or "") for message in body.messages)
    refuse_oversized(characters, model.longest_token, offer.engine.context, "messages")
    prompt = await model.encode(model.template.encode, [message.for_template() for message in body.messages])
    events = start_reply(offer, body, prompt, param="messages", default_limit=None, continues=False)
    return Reply(CHAT, model.id, body, events)
