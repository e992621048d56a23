"""POST /v1/embeddings."""

import base64
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from gateway.errors import invalid
from gateway.prompts.fitting import refuse_oversized, reply_limit
from gateway.prompts.text import Texts, encode_text
from gateway.replies.choices import AT_ONCE
from gateway.routes.body import Body, read_body
from gateway.routes.context import context_of
from gateway.routes.parameters import check_limit, check_tokens
from gateway.routes.responding import Json, Later
from swarm_core.generation.jobs import Tenant
from swarm_core.generation.passes import embed
from swarm_core.sessions.pool import Pool, PoolLimits
from swarm_core.tasks import all_or_none

router = APIRouter()


class EmbeddingBody(Body):
    model: str | None = None
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


@router.post("/v1/embeddings")
async def create_embeddings(request: Request) -> Response:
    body = await read_body(request, EmbeddingBody)
    offer, settings, _ = context_of(request, body.model)
    model, engine, length = offer.model, offer.engine, offer.context
    check_limit("input", len(body.input), settings.max_prompts, "--max-prompts")
    if (body.dimensions or 0) > (width := model.ends.width * len(model.pooling.modes)):
        raise invalid("dimensions", f"'dimensions' may be at most {width} for this model.")

    def encode(given: str | list[int]) -> list[int]:
        if isinstance(given, str):
            refuse_oversized(len(given), model.longest_token, length, "input")
        tokens = encode_text(model.tokenizer, given) if isinstance(given, str) else given
        if not given or not tokens:
            raise invalid("input", "'input' may not have an empty text.")
        check_tokens("input", tokens, model.ends.vocabulary)
        reply_limit(len(tokens), 0, length, "input")
        return tokens

    inputs = await model.work(lambda: list(map(encode, body.input)))
    engine.admission.check_ready(len(inputs[0]), len(inputs[0]))

    async def answer() -> Json:
        # Documents are embedded once, and would push chats out.
        tenant = Tenant(Pool(PoolLimits(sessions=0)), adapter=offer.adapter)
        todo, vectors = iter(enumerate(inputs)), dict[int, Json]()

        async def work() -> None:
            for index, tokens in todo:
                vector = _encode(await embed(engine, tokens, model.pooling, tenant), body)
                vectors[index] = {"object": "embedding", "index": index, "embedding": vector}

        await all_or_none(work() for _ in inputs[:AT_ONCE])
        count = sum(map(len, inputs))
        offer.meter.prompt_tokens.inc(count)
        usage = {"prompt_tokens": count, "total_tokens": count}
        return {"object": "list", "model": model.id, "data": [vectors[at] for at in sorted(vectors)], "usage": usage}

    return Later(answer)


def _encode(pooled: Tensor, body: EmbeddingBody) -> str | list[float]:
    """Of length 1, as OpenAI's are."""
    vector = normalize(pooled[: body.dimensions], dim=0)
    if body.encoding_format == "float":
        return vector.tolist()
    return base64.b64encode(vector.numpy().astype("<f4").tobytes()).decode()
