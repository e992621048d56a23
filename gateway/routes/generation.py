"""From a request's prompts to its events. Everything that can be checked is checked before any is made."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import LogitsProcessor

from gateway.constraints.grammar import Grammar
from gateway.errors import invalid
from gateway.prompts.fitting import reply_limit
from gateway.prompts.prompt import Prompt
from gateway.replies.choices import keep_best, merge
from gateway.replies.events import Choices, Events
from gateway.replies.sources import Source
from gateway.routes.context import Context
from gateway.routes.parameters import GenerationBody, check_limit, check_tokens
from swarm_core.generation.penalties import ReplyPenalties, TokenBias
from swarm_core.generation.sampling import DeadEndError, Sampling, check_sampling, sampling_config

# The fields that can ban tokens, to name in an error.
BANNING = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "no_repeat_ngram_size", "min_new_tokens")


def check_request(context: Context, body: GenerationBody, prompts: int = 1, param: str = "prompt") -> None:
    """The quick checks, which need no tokenizing."""
    settings = context.settings
    body.refuse_unhonoured()
    check_limit("n", body.n, settings.max_choices, "--max-choices")
    check_limit("best_of", body.candidates, settings.max_choices, "--max-choices")
    check_limit("num_beams", body.num_beams or 1, settings.max_beams, "--max-beams")
    check_limit("stop", len(body.stop), settings.max_stops, "--max-stops")
    check_limit(param, prompts * body.candidates, max(settings.max_prompts, body.candidates), "--max-prompts")
    body.check_token_ids(context.offer.model.ends.vocabulary)
    if body.exponential_decay_length_penalty and not context.offer.model.end_tokens:
        raise invalid("exponential_decay_length_penalty", "'exponential_decay_length_penalty' needs an end token.")
    if (beams := body.num_beams or 1) > 1:
        conflicts = {
            "stream": body.stream,
            "do_sample": body.do_sample,
            "temperature": body.do_sample is None and body.temperature,
            "guidance_scale": body.guidance_scale not in (None, 1),
            "best_of": body.candidates > body.n,
        }
        if name := next((name for name, conflict in conflicts.items() if conflict), None):
            raise invalid(
                name, f"'{name}' can't be used with 'num_beams': beam search is neither sampled nor streamed."
            )
        if body.n > beams:
            raise invalid("n", "'n' may not be more than 'num_beams'.")


async def start_reply(
    context: Context, body: GenerationBody, prompts: Sequence[Prompt], default_limit: int | None = None
) -> Choices:
    """The work starts when the events are first read."""
    offer = context.offer
    samplings = await offer.model.work(_samplings, context, body, prompts, offer.context, default_limit)
    offer.engine.admission.check_ready(len(prompts[0].tokens), len(prompts[0].tokens) + 1)
    choices: list[Callable[[], Events]] = []
    for prompt, sampling in zip(prompts, samplings, strict=True):
        source = Source(
            offer, context.tenant, replace(prompt, warms=body.n_predict == 0), sampling, body.stop, not choices
        )
        choices += [partial(source.events, index, _seed(body.seed, index)) for index in range(body.candidates)]
    return merge(choices) if body.candidates == body.n else keep_best(merge(choices), body.candidates, body.n)


def _samplings(
    context: Context, body: GenerationBody, prompts: Sequence[Prompt], length: int, default_limit: int | None
) -> list[Sampling]:
    model, asked, samplings = context.offer.model, body.asked(), list[Sampling]()
    limit = next((n for n in (body.token_limit, model.defaults.max_new_tokens) if n is not None), default_limit)
    top = 0 if body.top_scores is None and body.candidates > body.n else body.top_scores
    if body.top_scores is not None:
        _ = model.vocabulary
    bias = [TokenBias({int(token): value for token, value in body.logit_bias.items()})] if body.logit_bias else []
    shared = sampling_config(model.defaults, asked)
    for prompt in prompts:
        param, size = prompt.param, len(prompt.tokens)
        if not size:
            raise invalid(param, f"'{param}' is empty, and this model has no token to start from.")
        check_tokens(param, prompt.tokens, model.ends.vocabulary)
        config: Any = copy.copy(shared)
        config.max_new_tokens = reply_limit(size, limit, length, param)
        config.eos_token_id = sorted(model.end_tokens | prompt.end_tokens) or None
        if config.num_beams > 1:
            config.num_return_sequences, config.guidance_scale = body.n, None
            if prompt.constraint:
                raise invalid("num_beams", "'num_beams' can't be used with a schema, or with enforced tool calls.")
        processors: list[LogitsProcessor] = [*bias]
        if body.presence_penalty or body.frequency_penalty:
            processors.append(ReplyPenalties(body.presence_penalty, body.frequency_penalty, size))
        samplings.append(Sampling(config, processors, prompt.constraint, top))
    if asked.keys() & BANNING or isinstance(prompts[0].constraint, Grammar):
        try:
            check_sampling(model.ends.model, samplings[0], prompts[0].tokens, model.ends.vocabulary)
        except DeadEndError as error:
            param = next((name for name in BANNING if asked.get(name)), prompts[0].param)
            raise invalid(param, f"Invalid '{param}'. {error}") from error
    return samplings


def _seed(seed: int | None, choice: int) -> int | None:
    """Not seed + choice, or the next seed would repeat this one's choices."""
    return seed if seed is None or not choice else random.Random(f"{seed} {choice}").getrandbits(63)
