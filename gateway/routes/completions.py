"""POST /v1/completions."""

from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import PlainValidator

from gateway.prompts.fitting import refuse_oversized
from gateway.prompts.text import encode_text
from gateway.routes.body import read_body
from gateway.routes.generation import GenerationBody, start_reply
from gateway.routes.responding import Dialect, Reply

router = APIRouter()

DEFAULT_MAX_TOKENS = 16  # As OpenAI's.
COMPLETIONS = Dialect(
    id_prefix="cmpl-",
    whole_object="text_completion",
    chunk_object="text_completion",
    whole=lambda text: {"text": text},
    delta=lambda text: {"text": text},
)


def _one_prompt(value: Any) -> Any:
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | list):
        value = value[0]
    if isinstance(value, str) or (isinstance(value, list) and all(type(token) is int for token in value)):
        return value
    raise ValueError("give one prompt, as a string or a list of token ids")


class CompletionBody(GenerationBody):
    prompt: Annotated[str | list[int], PlainValidator(_one_prompt)]


@router.post("/v1/completions")
async def complete(request: Request) -> Response:
    body = await read_body(request, CompletionBody)
    body.refuse_unhonoured()
    offer = request.app.state.catalog.find(body.model)
    prompt = body.prompt
    if isinstance(prompt, str):
        refuse_oversized(len(prompt), offer.model.longest_token, offer.engine.context, "prompt")
        prompt = await offer.model.encode(encode_text, offer.model.tokenizer, prompt)
    events = start_reply(offer, body, prompt, param="prompt", default_limit=DEFAULT_MAX_TOKENS, continues=True)
    return Reply(COMPLETIONS, offer.model.id, body, events)
