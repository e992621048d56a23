"""Classifier-free guidance: each token needs two sequences' logits, so it is sampled outside the loop."""

from collections.abc import AsyncGenerator, Sequence

from swarm_core.generation.engine import Engine
from swarm_core.generation.jobs import Tenant
from swarm_core.generation.passes import logits_from
from swarm_core.generation.sampling import Sampler, Token
from swarm_core.sessions.pool import Pool, PoolLimits


async def generate_guided(engine: Engine, prompt: Sequence[int], sampler: Sampler) -> AsyncGenerator[Token]:
    """As in transformers, the unguided sequence starts from the prompt's last token."""
    tokens, tenant, finished = list(prompt), Tenant(Pool(PoolLimits(sessions=4, tokens=float("inf")))), False
    try:
        while not finished:
            pair = (tokens, tokens[len(prompt) - 1 :])
            guided, unguided = await logits_from(engine, [(sequence, len(sequence) - 1) for sequence in pair], tenant)
            token = await engine.compute(sampler.pick, tokens, guided[0], unguided[0])
            tokens.append(token.id)
            finished = token.finish is not None
            yield token
    finally:
        engine.admission.empty(tenant.pool)
