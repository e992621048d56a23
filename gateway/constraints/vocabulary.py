"""A tokenizer's tokens as bytes, which llguidance works out for every kind of tokenizer."""

from collections.abc import Collection
from typing import Any

from llguidance.hf import from_tokenizer

from gateway.errors import invalid
from swarm_core.errors import first_line


class Vocabulary:
    """Takes up to a second to build."""

    def __init__(self, tokenizer: Any, size: int, end_tokens: Collection[int]) -> None:
        self.size = size  # The head's, which may be more or less than the tokenizer's.
        self._added = {token.content: number for number, token in tokenizer.added_tokens_decoder.items()}
        try:
            self.guide = from_tokenizer(tokenizer, max(size, len(tokenizer)), sorted(end_tokens) or None)
        except ValueError as error:
            message = f"This 'model' has a tokenizer that gives no logprobs or grammars: {first_line(error)}."
            raise invalid("model", message) from error

    def bytes_of(self, token: int) -> bytes:
        return self.guide.decode_bytes([token])

    def control_token(self, text: str) -> int | None:
        """The token for this marker, if a grammar can name it only by number."""
        token = self._added.get(text)
        return token if token is not None and self.guide.is_special_token(token) else None
