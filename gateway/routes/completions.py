"""POST /v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import BeforeValidator, Field

from gateway.editing.filler import Gap
from gateway.errors import invalid
from gateway.model import Model
from gateway.prompts.fitting import characters_to_keep, refuse_oversized, tail_in_steps
from gateway.prompts.prompt import Prompt
from gateway.prompts.text import Texts, encode_text
from gateway.replies.events import Arguments, Call, Reasoning, Text
from gateway.routes.body import read_body
from gateway.routes.choices import ChoiceDialect
from gateway.routes.context import context_of
from gateway.routes.filling import gap_prompt, prompt_room
from gateway.routes.generation import check_request, start_reply
from gateway.routes.logprobs import completion_logprobs
from gateway.routes.parameters import GenerationBody, check_tokens
from gateway.routes.responding import Json, respond

router = APIRouter()

DEFAULT_MAX_TOKENS = 16  # As OpenAI's.


def _count_of_flag(value: Any) -> Any:
    """Some clients send chat's boolean here."""
    return (0 if value else None) if isinstance(value, bool) else value


class CompletionBody(GenerationBody):
    prompt: Texts
    suffix: str | None = None
    best_of: int | None = Field(None, ge=1)
    echo: bool = False
    logprobs: Annotated[Annotated[int, Field(ge=0, le=20)] | None, BeforeValidator(_count_of_flag)] = None

    @property
    def candidates(self) -> int:
        return self.best_of or self.n

    @property
    def top_scores(self) -> int | None:
        return self.logprobs


class Completions(ChoiceDialect):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, model: Model, body: GenerationBody, prompt_characters: Sequence[int]) -> None:
        super().__init__(model, body, len(prompt_characters) * body.n)
        self._prompt_characters = prompt_characters

    def delta(self, index: int, event: Text | Reasoning | Call | Arguments) -> Json:
        assert isinstance(event, Text)
        if self.body.top_scores is None:
            return {"text": event.text}
        before = self._prompt_characters[index // self.body.n]
        return {"text": event.text, "logprobs": completion_logprobs(self.model.vocabulary, event.tokens, before)}

    def message(self, index: int) -> Json:
        return self.delta(index, Text(self.choices[index].text, self.choices[index].tokens))


@router.post("/v1/completions")
async def complete(request: Request) -> Response:
    return await complete_body(request, await read_body(request, CompletionBody), trims=False)


async def complete_body(request: Request, body: CompletionBody, trims: bool) -> Response:
    """`trims` cuts the start off a prompt that is too long. One with a suffix is always trimmed."""
    context = context_of(request, body.model, typing=True)
    check_request(context, body, len(body.prompt))
    if body.candidates < body.n or (body.stream and body.candidates > body.n):
        raise invalid("best_of", "'best_of' may not be less than 'n', nor more than 'n' in a stream.")
    model, length = context.offer.model, context.offer.context
    if body.suffix and (body.echo or not all(isinstance(given, str) for given in body.prompt)):
        raise invalid("suffix", "'suffix' can't be used with 'echo', or with a prompt of token ids.")
    room = prompt_room(length, body.token_limit)

    def prepare(given: str | list[int]) -> tuple[Prompt, int]:
        is_marked = isinstance(given, str) and model.filler.has_markers(given)
        if not isinstance(given, str):
            check_tokens("prompt", given, model.ends.vocabulary)
            shown = body.echo or body.logprobs is not None
            text, tokens = model.tokenizer.decode(given * shown, clean_up_tokenization_spaces=False), given
        elif body.suffix or (body.suffix == "" and not is_marked and not body.echo):
            return gap_prompt(context, body, Gap(given, body.suffix or "", "prompt"), length), len(given)
        elif trims:
            text, tokens = given, encode_text(model.tokenizer, tail_in_steps(given, characters_to_keep(room)))
        else:
            refuse_oversized(len(given), model.longest_token, length, "prompt")
            text, tokens = given, encode_text(model.tokenizer, given)
        if trims and len(tokens) > room:
            tokens = tokens[:1] + tail_in_steps(tokens[1:], room - 1)  # The first may be BOS, or a marker.
        prompt = Prompt(tokens, "prompt", tokens, end_tokens=model.filler.end_tokens if is_marked else frozenset())
        return replace(prompt, echo=text, scores_echo=body.logprobs is not None) if body.echo else prompt, len(text)

    prompts, sizes = zip(*await model.work(lambda: list(map(prepare, body.prompt))), strict=True)
    choices = await start_reply(context, body, prompts, DEFAULT_MAX_TOKENS)
    return respond(Completions(model, body, sizes), choices, body.stream)
