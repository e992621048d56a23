"""What the routes that complete code share."""

from dataclasses import replace

from gateway.editing.filler import Gap
from gateway.prompts.prompt import Prompt
from gateway.routes.context import Context
from gateway.routes.parameters import GenerationBody

DEFAULT_MAX_TOKENS = 256
DEFAULT_TEMPERATURE = 0.2  # Editors that name none expect the likeliest code.


def prompt_room(context: int, reply_tokens: int | None) -> int:
    """The same whatever is asked for, up to a point, so that a warm-up and a completion trim alike."""
    return context - min(max(reply_tokens or 0, DEFAULT_MAX_TOKENS), context // 4)


def gap_prompt(context: Context, body: GenerationBody, gap: Gap, length: int) -> Prompt:
    """Call it through `Model.work`."""
    model = context.offer.model
    gap = replace(gap, heals=(body.num_beams or 1) == 1)
    return model.filler.prompt(gap, prompt_room(length, body.token_limit), model.vocabulary)


def cool(body: GenerationBody) -> None:
    if body.temperature is None and (body.num_beams or 1) == 1:
        body.temperature = DEFAULT_TEMPERATURE
