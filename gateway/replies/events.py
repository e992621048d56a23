"""One reply, as the stream of events that every dialect encodes."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Literal, NamedTuple

from gateway.replies.detokenizer import Detokenizer
from gateway.replies.stops import StopFinder
from swarm_core.generation.jobs import Token


class Finish(NamedTuple):
    reason: Literal["stop", "length"]
    prompt_tokens: int
    completion_tokens: int

    def usage(self) -> dict[str, int]:
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
        }


Events = AsyncGenerator[str | Finish]  # Pieces of text, none empty, then one Finish.


async def reply_events(
    tokens: AsyncGenerator[Token], detokenizer: Detokenizer, stops: Sequence[str], prompt_tokens: int
) -> Events:
    finder, count, ended = StopFinder(stops), 0, False
    async with aclosing(tokens):
        async for token in tokens:
            count += 1
            ended = token.finish == "end"
            if text := "" if ended else finder.feed(detokenizer.feed(token.id)):
                yield text
            if finder.stopped:
                break
    if finder.held:
        yield finder.held
    yield Finish("stop" if ended or finder.stopped else "length", prompt_tokens, count)
