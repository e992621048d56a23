"""A raw prompt to token ids. Control tokens written in it are parsed."""

from typing import Any


def encode_text(tokenizer: Any, text: str) -> list[int]:
    tokens: list[int] = tokenizer.encode(text)
    start = tokenizer.bos_token_id
    if tokenizer.bos_token and text.startswith(tokenizer.bos_token) and tokens[:2] == [start, start]:
        return tokens[1:]  # The client wrote the template itself.
    return tokens or ([] if start is None else [start])
