"""A raw prompt to token ids. Control tokens written in it are parsed."""

from typing import Annotated, Any

from pydantic import PlainValidator


def _as_list(value: Any) -> Any:
    def is_tokens(one: Any) -> bool:
        return isinstance(one, list) and all(type(token) is int for token in one)

    if isinstance(value, str) or is_tokens(value):
        return [value]
    if isinstance(value, list) and all(isinstance(one, str) or is_tokens(one) for one in value):
        return value
    raise ValueError("give a string, a list of token ids, or a list of either")


Texts = Annotated[
    list[str | list[int]], PlainValidator(_as_list, json_schema_input_type=str | list[int] | list[str | list[int]])
]


def encode_text(tokenizer: Any, text: str) -> list[int]:
    tokens: list[int] = tokenizer.encode(text)
    start = tokenizer.bos_token_id
    if tokenizer.bos_token and text.startswith(tokenizer.bos_token) and tokens[:2] == [start, start]:
        return tokens[1:]  # The client wrote the template itself.
    return tokens or ([] if start is None else [start])
