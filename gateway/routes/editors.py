"""The routes of Copilot and FauxPilot, and Mistral's POST /v1/fim/completions."""

import time

from fastapi import APIRouter, Request, Response

from gateway.editing.filler import Gap
from gateway.routes.body import read_body
from gateway.routes.chat import Chat
from gateway.routes.completions import CompletionBody, complete_body
from gateway.routes.context import context_of
from gateway.routes.filling import DEFAULT_MAX_TOKENS, cool, gap_prompt
from gateway.routes.generation import check_request, start_reply
from gateway.routes.parameters import Count, GenerationBody, Seed
from gateway.routes.responding import Json, respond

router = APIRouter()

TOKEN_S = 3600


@router.post("/v1/engines/{engine:path}/completions")
async def complete_with_engine(request: Request, engine: str) -> Response:
    """Copilot's engines are named after GitHub's models, so any name that isn't ours means the default."""
    body = await read_body(request, CompletionBody)
    catalog = request.app.state.catalog
    body.model = body.model or (engine if catalog.names.is_known(engine, list(catalog.by_name())) else None)
    return await complete_body(request, body, trims=True)


@router.get("/copilot_internal/v2/token", response_model=None)
async def copilot_token() -> Json:
    """The plugin wants one before it asks for completions. It grants nothing."""
    return {"token": "swarmgate", "expires_at": int(time.time()) + 2 * TOKEN_S, "refresh_in": TOKEN_S}


class FimBody(GenerationBody):
    prompt: str
    suffix: str = ""
    random_seed: Seed | None = None
    min_tokens: Count | None = None


@router.post("/v1/fim/completions")
async def fill_in(request: Request) -> Response:
    body = await read_body(request, FimBody)
    body.seed = body.seed if body.random_seed is None else body.random_seed
    if body.min_tokens:
        body.min_new_tokens = body.min_tokens
    cool(body)
    context = context_of(request, body.model, typing=True)
    check_request(context, body)
    model, gap = context.offer.model, Gap(body.prompt, body.suffix, "prompt")
    prompt = await model.work(gap_prompt, context, body, gap, context.offer.context)
    return respond(
        Chat(model, body, body.n), await start_reply(context, body, [prompt], DEFAULT_MAX_TOKENS), body.stream
    )
