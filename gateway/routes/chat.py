"""POST /v1/chat/completions."""

from collections.abc import Iterable
from typing import Annotated, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from gateway.errors import invalid
from gateway.prompts.tool_prompt import Message
from gateway.replies.events import Arguments, Call, Reasoning, Scored, Text
from gateway.routes.body import Body, as_typed_object, read_body
from gateway.routes.choices import ChoiceDialect
from gateway.routes.context import context_of
from gateway.routes.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Ask,
    CallArguments,
    Content,
    ConversationBody,
    Effort,
    FunctionSpec,
    SchemaSpec,
    conversation_prompt,
    json_output,
)
from gateway.routes.generation import check_request, start_reply
from gateway.routes.logprobs import chat_logprobs
from gateway.routes.responding import Json, respond

router = APIRouter()


class Function(Body):
    name: str
    arguments: CallArguments = {}


class ToolCall(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = None
    tool_calls: list[ToolCall] = []

    def for_template(self) -> Message:
        # Templates ask whether a message has the key, not whether the list is empty.
        return self.model_dump(exclude=None if self.tool_calls else {"tool_calls"}) | {"content": self.content or ""}


class ToolSpec(Body):
    type: Literal["function"] = "function"
    function: FunctionSpec


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[ToolSpec]


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaSpec | None = None


class ChatBody(ConversationBody):
    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[ToolSpec] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed_object)] = ToolChoice(type="auto")
    response_format: ResponseFormat = ResponseFormat(type="text")
    reasoning_effort: Effort | None = None
    logprobs: bool = False

    @property
    def top_scores(self) -> int | None:
        return (self.top_logprobs or 0) if self.logprobs else None

    def ask(self) -> Ask:
        for index, message in enumerate(self.messages):
            if message.content is None and message.role != "assistant":
                raise invalid(f"messages[{index}].content", f"'messages[{index}].content' is required.")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "'top_logprobs' needs 'logprobs' to be true.")
        form, choice = self.response_format, self.tool_choice
        if form.type == "json_schema" and form.json_schema is None:
            raise invalid("response_format.json_schema", "'response_format.json_schema' is required.")
        mode: Literal["none", "auto", "required"]
        if choice.type == "function" and choice.function:
            mode, allowed, self.parallel_tool_calls = "required", [choice.function.name], False
        elif choice.type == "allowed_tools" and choice.allowed_tools:
            mode, allowed = choice.allowed_tools.mode, [tool.function.name for tool in choice.allowed_tools.tools]
        elif choice.type == "function" or choice.type == "allowed_tools":
            raise invalid(f"tool_choice.{choice.type}", f"'tool_choice.{choice.type}' is required.")
        else:
            mode, allowed = choice.type, None
        messages, functions = [one.for_template() for one in self.messages], [tool.function for tool in self.tools]
        output = json_output(form.type, form.json_schema or SchemaSpec())
        return Ask(messages, functions, mode, allowed, output, self.reasoning_effort, "messages", "response_format")


class Chat(ChoiceDialect):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def opening(self) -> Iterable[Json]:
        return [self.chunk(at, {"delta": {"role": "assistant", "content": ""}}) for at in range(len(self.choices))]

    def delta(self, index: int, event: Text | Reasoning | Call | Arguments) -> Json:
        """One kind in each, since some clients read only one."""
        match event:
            case Text(text, tokens):
                return {"delta": {"content": text}} | (self._logprobs(tokens) if tokens else {})
            case Reasoning(text):
                return {"delta": {"reasoning_content": text}}
            case Call():
                return {"delta": {"tool_calls": [{"index": event.index, **_call(event, "")}]}}
            case Arguments(text, call):
                return {"delta": {"tool_calls": [{"index": call, "function": {"arguments": text}}]}}

    def message(self, index: int) -> Json:
        choice = self.choices[index]
        message: Json = {"role": "assistant", "content": choice.text, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.calls:
            calls = [_call(call, "".join(pieces)) for call, pieces in choice.calls]
            message |= {"content": choice.text or None, "tool_calls": calls}
        return {"message": message} | self._logprobs(choice.tokens)

    def _logprobs(self, tokens: list[Scored]) -> Json:
        if self.body.top_scores is None:
            return {}
        return {"logprobs": {"content": chat_logprobs(self.model.vocabulary, tokens), "refusal": None}}


def _call(call: Call, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


@router.post("/v1/chat/completions")
async def chat(request: Request) -> Response:
    body = await read_body(request, ChatBody)
    context = context_of(request, body.model)
    check_request(context, body)
    choices = await start_reply(context, body, [await conversation_prompt(context, body, body.ask())])
    return respond(Chat(context.offer.model, body, body.n), choices, body.stream)
