"""Messages to token ids, by the model's chat template."""

from typing import Any

import jinja2

from gateway.errors import invalid
from swarm_core.errors import first_line

Message = dict[str, Any]
TEMPLATE_ERRORS = (jinja2.TemplateError, ValueError, TypeError, LookupError)


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # Templates without a system role either raise or drop the message.
        probe = [{"role": "system", "content": "7f3a9c"}, {"role": "user", "content": "Hello"}]
        try:
            self._has_system_role = "7f3a9c" in tokenizer.apply_chat_template(probe, tokenize=False)
        except TEMPLATE_ERRORS:
            self._has_system_role = False

    def encode(self, messages: list[Message]) -> list[int]:
        messages = [
            {**message, "role": "system"} if message["role"] == "developer" else message for message in messages
        ]
        try:
            tokens: list[int] = self._tokenizer.apply_chat_template(
                messages if self._has_system_role else _without_system_role(messages),
                add_generation_prompt=True,
                sanitize_control_tokens=True,
                return_dict=False,
            )
        except TEMPLATE_ERRORS as error:
            raise invalid(
                "messages", f"The model's chat template rejects these messages: {first_line(error)}."
            ) from error
        return tokens


def _without_system_role(messages: list[Message]) -> list[Message]:
    """Put each instruction in front of the next user message, or after the last."""
    result: list[Message] = []
    instructions: list[str] = []
    for message in messages:
        if message["role"] == "system":
            instructions.append(message["content"])
        elif message["role"] == "user":
            result.append({**message, "content": "\n\n".join([*instructions, message["content"]])})
            instructions = []
        else:
            result.append(message)
    if instructions:
        last = [result.pop()["content"]] if result and result[-1]["role"] == "user" else []
        result.append({"role": "user", "content": "\n\n".join([*last, *instructions])})
    return result
