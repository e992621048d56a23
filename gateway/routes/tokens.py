"""POST /tokenize and /detokenize, in the forms of both vLLM and llama.cpp."""

from fastapi import APIRouter, Request
from pydantic import AliasChoices, Field

from gateway.errors import invalid
from gateway.prompts.text import encode_text
from gateway.routes.body import Body, read_body, validated
from gateway.routes.chat import ChatBody
from gateway.routes.context import context_of
from gateway.routes.conversation import conversation_prompt
from gateway.routes.parameters import check_tokens
from gateway.routes.responding import Json

router = APIRouter()

MAX_CHARACTERS = 1 << 20  # About a second of the thread that every request needs.


class TokenizeBody(Body):
    model: str | None = None
    prompt: str | None = Field(None, max_length=MAX_CHARACTERS)
    content: str | None = Field(None, max_length=MAX_CHARACTERS)
    add_special_tokens: bool | None = Field(None, validation_alias=AliasChoices("add_special_tokens", "add_special"))


class DetokenizeBody(Body):
    model: str | None = None
    tokens: list[int] = Field(max_length=MAX_CHARACTERS)


@router.post("/tokenize", response_model=None)
async def tokenize(request: Request) -> Json:
    body = await read_body(request, TokenizeBody)
    context = context_of(request, body.model)
    model, text = context.offer.model, body.content if body.prompt is None else body.prompt
    if "messages" in (body.model_extra or {}):
        chat = validated(ChatBody, body.model_extra)
        tokens = (await conversation_prompt(context, chat, chat.ask())).tokens
    elif text is None:
        raise invalid("prompt", "Give 'prompt', 'content' or 'messages'.")
    elif text and (body.prompt is not None if body.add_special_tokens is None else body.add_special_tokens):
        tokens = await model.work(encode_text, model.tokenizer, text)
    else:
        tokens = await model.work(lambda: model.tokenizer.encode(text, add_special_tokens=False))
    return {"tokens": tokens, "count": len(tokens), "max_model_len": context.offer.context}


@router.post("/detokenize", response_model=None)
async def detokenize(request: Request) -> Json:
    body = await read_body(request, DetokenizeBody)
    model = context_of(request, body.model).offer.model
    check_tokens("tokens", body.tokens, model.ends.vocabulary)
    text = await model.work(lambda: model.tokenizer.decode(body.tokens, clean_up_tokenization_spaces=False))
    return {"prompt": text, "content": text}
