"""What chat and Responses share: messages, tools and output formats, and the prompt that they make."""

import contextlib
import json
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic_core
from pydantic import BeforeValidator, Field

from gateway.constraints.grammar import Grammar
from gateway.constraints.lark import reply_grammar
from gateway.errors import invalid
from gateway.model import Model
from gateway.prompts.chat import ChatTemplate, Conversation
from gateway.prompts.fitting import refuse_oversized
from gateway.prompts.prompt import Prompt
from gateway.prompts.tool_prompt import Message
from gateway.replies.parser import Layout
from gateway.routes.body import Body
from gateway.routes.context import Context
from gateway.routes.parameters import GenerationBody
from gateway.tools.formats import Schema, Tool, Toolbox

MAX_MESSAGES, MAX_TOOLS = 8192, 512
TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
NO_PARAMETERS: Schema = {"type": "object", "properties": {}, "additionalProperties": False}
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str) or kind not in TEXT_PARTS or not isinstance(part.get(TEXT_PARTS[kind]), str):
            raise ValueError('only parts like {"type": "text", "text": "..."} are supported, not ' + repr(kind)[:40])
        texts.append(part[TEXT_PARTS[kind]])
    return "".join(texts)


def _parse_arguments(arguments: Any) -> Any:
    """OpenAI sends JSON text, and templates expect the object."""
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            return pydantic_core.from_json(arguments.strip() or "{}")
    return arguments


Content = Annotated[str | None, BeforeValidator(_join_parts)]
CallArguments = Annotated[Any, BeforeValidator(_parse_arguments)]


class FunctionSpec(Body):
    name: str = Field(pattern=r"^[A-Za-z0-9_.\-]{1,128}$")
    description: str = ""
    parameters: Schema = NO_PARAMETERS
    strict: bool = False


class SchemaSpec(Body):
    name: str = ""
    description: str = ""
    given: Schema = Field(default={}, alias="schema")


class ConversationBody(GenerationBody):
    parallel_tool_calls: bool = True
    top_logprobs: int | None = Field(None, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False


@dataclass(frozen=True)
class Ask:
    """A request of either dialect."""

    messages: list[Message]
    functions: list[FunctionSpec]
    mode: Literal["none", "auto", "required"]
    allowed: list[str] | None  # The names that `tool_choice` limits the reply to.
    output: SchemaSpec | None
    effort: str | None
    messages_param: str
    output_param: str


def json_output(kind: str, spec: SchemaSpec) -> SchemaSpec | None:
    return {"json_schema": spec, "json_object": SchemaSpec(schema={"type": "object"})}.get(kind)


async def conversation_prompt(context: Context, body: ConversationBody, ask: Ask) -> Prompt:
    model = context.offer.model
    if model.template is None:
        cure = "Use /v1/completions, or give the gateway a --chat-template."
        raise invalid("model", f"The 'model' {model.id} has no chat template. {cure}")
    characters = sum(len(message["content"]) for message in ask.messages)
    refuse_oversized(characters, model.longest_token, context.offer.context, ask.messages_param)
    return await model.work(_prompt, model, model.template, body, ask)


def _prompt(model: Model, template: ChatTemplate, body: ConversationBody, ask: Ask) -> Prompt:
    toolbox = _toolbox(template, body, ask)
    shown = {"name", "description", "parameters"}
    tools = [{"type": "function", "function": one.model_dump(include=shown)} for one in ask.functions if toolbox]
    variables = {"reasoning_effort": ask.effort, "enable_thinking": ask.effort != "none"} if ask.effort else {}
    instructions = [_describe(ask.output)] if ask.output and len(ask.output.given) > 1 else []
    continues = body.continue_final_message
    if continues and (ask.output or (toolbox and toolbox.required)):
        message = "'continue_final_message' can't be used with a schema, or with a required tool call."
        raise invalid("continue_final_message", message)
    tokens = template.encode(
        Conversation(
            ask.messages, tools, instructions, variables | body.chat_template_kwargs, continues, ask.messages_param
        )
    )

    thinking, is_thinking = template.thinking, False
    if thinking:
        # The template may have opened the reasoning, or closed it to turn it off.
        end = ask.messages[-1]["content"] if continues else model.tokenizer.decode(tokens[-8:]).rstrip()
        is_thinking = end.rfind(thinking[0]) > end.rfind(thinking[1]) if continues else end.endswith(thinking[0])
        thinking = thinking if is_thinking or not (continues or end.endswith(thinking[1])) else None
    layout = Layout(thinking, is_thinking, toolbox, is_json=ask.output is not None)

    grammar = None
    if ask.output:
        grammar = Grammar(
            model.vocabulary, reply_grammar(Layout(), ask.output.given, model.vocabulary), ask.output_param
        )
    if (ask.output and layout.markers) or (toolbox and toolbox.is_enforced):
        lark = reply_grammar(layout, ask.output.given if ask.output else None, model.vocabulary)
        grammar = Grammar(model.vocabulary, lark, "tools")
    return Prompt(tokens, ask.messages_param, tokens if continues else (), layout=layout, constraint=grammar)


def _toolbox(template: ChatTemplate, body: ConversationBody, ask: Ask) -> Toolbox | None:
    tools = {one.name: Tool(one.name, one.parameters, one.strict) for one in ask.functions}
    if len(tools) < len(ask.functions):
        raise invalid("tools", "'tools' has two functions of one name.")
    if unknown := set(ask.allowed or ()) - tools.keys():
        raise invalid("tool_choice", f"'tool_choice' names {min(unknown)[:128]!r}, which is not in 'tools'.")
    callable_ = tools if ask.allowed is None else {name: tools[name] for name in ask.allowed}
    if ask.mode == "required" and not callable_:
        raise invalid("tool_choice", "'tool_choice' requires a call, and 'tools' has no function for it.")
    if ask.mode == "none" or not callable_:
        return None
    if len(callable_) < len(tools):  # Only a grammar can keep the model from the others.
        callable_ = {name: Tool(name, tool.parameters, strict=True) for name, tool in callable_.items()}
    return Toolbox(template.call_format, callable_, ask.mode == "required", body.parallel_tool_calls)


def _describe(output: SchemaSpec) -> str:
    """The grammar shapes the reply, but the model must see the schema to know what its fields mean."""
    return (
        f"{output.description}\nAnswer in JSON, by this schema:\n{json.dumps(output.given, ensure_ascii=False)}".strip()
    )
