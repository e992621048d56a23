"""POST /v1/responses, without state: every request brings its whole history."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from gateway.errors import invalid, unsupported
from gateway.prompts.tool_prompt import Message
from gateway.routes.body import Body, as_typed_object, read_body, validated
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
from gateway.routes.responding import Json, respond
from gateway.routes.response_events import Responses

router = APIRouter()


class Typed(Body):
    type: str = "message"


class MessageItem(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class CallItem(Body):
    call_id: str
    name: str
    arguments: CallArguments = {}


class ResultItem(Body):
    call_id: str
    output: Content


class TextPart(Body):
    text: str


class ReasoningItem(Body):
    content: list[TextPart] = []


class Named(Body):
    type: str = "function"
    name: str = ""


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str = ""
    mode: Literal["auto", "required"] = "auto"
    tools: list[Named] = []


class TextFormat(SchemaSpec):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Body):
    format: TextFormat = TextFormat()


class ReasoningOptions(Body):
    effort: Effort | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesBody(ConversationBody):
    input: Annotated[list[Typed], BeforeValidator(_as_items)] = Field([], max_length=MAX_MESSAGES)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[Typed] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[ToolChoice, BeforeValidator(as_typed_object)] = ToolChoice(type="auto")
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = []
    metadata: dict[str, str] = {}

    @property
    def token_limit(self) -> int | None:
        return super().token_limit if self.max_output_tokens is None else self.max_output_tokens

    @property
    def top_scores(self) -> int | None:
        return (self.top_logprobs or 0) if self.top_logprobs or "message.output_text.logprobs" in self.include else None

    def ask(self) -> Ask:
        if name := "n" if self.n > 1 else "prompt" if "prompt" in (self.model_extra or {}) else None:
            raise unsupported(name)
        # Other kinds of tools are run by OpenAI's servers.
        functions = [
            validated(FunctionSpec, tool.model_dump(), f"tools[{index}]")
            for index, tool in enumerate(self.tools)
            if tool.type == "function"
        ]
        choice = self.tool_choice
        mode: Literal["none", "auto", "required"]
        if choice.type == "function":
            mode, allowed, self.parallel_tool_calls = "required", [choice.name], False
        elif choice.type == "allowed_tools":
            mode, allowed = choice.mode, [tool.name for tool in choice.tools if tool.type == "function"]
        else:
            mode, allowed = choice.type, None
        output = json_output(self.text.format.type, self.text.format)
        return Ask(self._messages(), functions, mode, allowed, output, self.reasoning.effort, "input", "text.format")

    def settings(self, functions: list[FunctionSpec]) -> Json:
        """Those that a response repeats."""
        choice, form = self.tool_choice, self.text.format
        return {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "temperature": self.temperature,
            "top_p": self.top_p,
            "text": {"format": {"type": form.type} | form.model_dump(by_alias=True, exclude_unset=True)},
            "tool_choice": choice.model_dump(exclude_unset=True) if len(choice.model_fields_set) > 1 else choice.type,
            "tools": [function.model_dump() for function in functions],
        }

    def _messages(self) -> list[Message]:
        """One turn's reasoning, text and calls are separate items here, and one message in a template."""
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def turn(role: str) -> Message:
            if not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": ""})
            return messages[-1]

        for index, item in enumerate(self.input):
            fields, param = item.model_dump(), f"input[{index}]"
            if item.type == "message":
                given = validated(MessageItem, fields, param)
                message = turn(given.role)
                message["content"] = "\n\n".join(filter(None, [message["content"], given.content]))
            elif item.type == "reasoning":
                if text := "".join(part.text for part in validated(ReasoningItem, fields, param).content):
                    turn("assistant")["reasoning_content"] = text
            elif item.type == "function_call":
                call = validated(CallItem, fields, param)
                function = {"name": call.name, "arguments": call.arguments}
                calls = turn("assistant").setdefault("tool_calls", [])
                calls.append({"id": call.call_id, "type": "function", "function": function})
            elif item.type == "function_call_output":
                result = validated(ResultItem, fields, param)
                messages.append({"role": "tool", "tool_call_id": result.call_id, "content": result.output})
            elif not item.type.endswith(("_call", "_call_output")):  # Those are of the tools that we skip.
                raise invalid(f"{param}.type", f"'{param}.type' is {item.type[:40]!r}, which is not supported.")
        if not messages:
            raise invalid("input", "'input' is required.")
        return messages


@router.post("/v1/responses")
async def create_response(request: Request) -> Response:
    body = await read_body(request, ResponsesBody)
    context = context_of(request, body.model)
    check_request(context, body)
    ask = body.ask()
    choices = await start_reply(context, body, [await conversation_prompt(context, body, ask)])
    return respond(Responses(context.offer.model, body.settings(ask.functions)), choices, body.stream)
