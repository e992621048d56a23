"""The choices for one prompt: where their tokens come from, and what they share."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from itertools import accumulate

from gateway.offers import Offer
from gateway.prompts.prompt import Prompt
from gateway.replies.detokenizer import Detokenizer
from gateway.replies.events import Events, Finish, Scored, Text
from gateway.replies.parser import Parser
from gateway.replies.reading import reply_events
from swarm_core.generation.guidance import generate_guided
from swarm_core.generation.jobs import Tenant
from swarm_core.generation.passes import score, warm
from swarm_core.generation.sampling import Sampler, Sampling, Token
from swarm_core.library.beams import search_beams


class Source:
    def __init__(
        self, offer: Offer, tenant: Tenant, prompt: Prompt, sampling: Sampling, stops: Sequence[str], first: bool
    ) -> None:
        """`first` says that this is the request's first prompt."""
        self._model, self._engine, self._tenant = offer.model, offer.engine, tenant
        self._meter = offer.meter
        self._prompt, self._sampling, self._stops, self._first = prompt, sampling, stops, first
        self._sharing = asyncio.Lock()
        self._echo: Text | None = None
        self._beams: list[list[Token]] | None = None

    async def events(self, choice: int, seed: int | None) -> Events:
        prompt, model = self._prompt, self._model
        if prompt.echo is not None:
            async with self._sharing:
                self._echo = self._echo or Text(prompt.echo, await self._score_prompt() if prompt.scores_echo else [])
            yield self._echo
        hidden = {token for token, text in model.special_tokens.items() if text not in prompt.layout.markers}
        detokenizer = Detokenizer(model.tokenizer, hidden, prompt.before_reply, prompt.healed)
        readers = (detokenizer, Parser(prompt.layout), prompt.cutter(self._stops))
        self._meter.prompt_tokens.inc(0 if choice else len(prompt.tokens))
        tokens = self._meter.watch(self._tokens(choice, seed), not choice, self._first)
        async with aclosing(reply_events(tokens, *readers, len(prompt.tokens))) as events:
            async for event in events:
                if choice and isinstance(event, Finish):  # The prompt is counted once.
                    event.usage = replace(event.usage, prompt=0, cached=0)
                yield event

    async def _tokens(self, choice: int, seed: int | None) -> AsyncGenerator[Token]:
        engine, prompt, sampling = self._engine, self._prompt.tokens, self._sampling
        if not sampling.config.max_new_tokens:
            if self._prompt.warms and not choice:
                await warm(engine, prompt, self._tenant)
            return
        if sampling.config.num_beams > 1:
            async with self._sharing:
                self._beams = self._beams or await search_beams(engine, prompt, sampling, self._tenant)
            for token in self._beams[choice]:
                yield token
            return
        arguments = (engine.ends.model, sampling, len(prompt), seed)
        # A watermark starts by shuffling a million numbers.
        is_slow = sampling.config.watermarking_config is not None
        sampler = await self._model.work(Sampler, *arguments) if is_slow else Sampler(*arguments)
        if sampler.guidance is None:
            tokens = engine.generate(prompt, sampler, self._tenant, self._first and not choice)
        else:
            tokens = generate_guided(engine, prompt, sampler)
        async with aclosing(tokens):
            async for token in tokens:
                yield token

    async def _score_prompt(self) -> list[Scored]:
        tokens, text = self._prompt.tokens, self._prompt.echo or ""
        scores = await score(self._engine, tokens, 1, self._sampling.logprobs or 0, self._tenant)

        def offsets() -> list[int]:
            """Counted back from the reply, as the tokenizer may have added tokens that the text doesn't have."""
            detokenizer = Detokenizer(self._model.tokenizer, ())
            *starts, end = accumulate((len(detokenizer.feed(token)) for token in tokens), initial=0)
            return [max(start - end, -len(text)) for start in starts]

        return [Scored(*row) for row in zip(tokens, await self._model.work(offsets), [None, *scores], strict=True)]
