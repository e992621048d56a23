"""What the chat and completions dialects share: their parameters, and the way from token ids to events."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from gateway.catalog import Offer
from gateway.errors import invalid, unsupported
from gateway.prompts.fitting import reply_limit
from gateway.replies.detokenizer import Detokenizer
from gateway.replies.events import Events, reply_events
from gateway.routes.body import Body
from swarm_core.generation.sampling import Sampler, sampling_config

# Fields that would change the reply and that we don't honour, with the values that ask for nothing.
NOT_HONOURED: dict[str, list[Any]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "logprobs": [False],
    "top_logprobs": [0],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "logit_bias": [{}],
    "response_format": [{"type": "text"}],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "modalities": [["text"]],
    "audio": [],
    "moderation": [],
    "web_search_options": [],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "store": [False],
    "chat_template_kwargs": [{}],
    "continue_final_message": [False],
    # transformers' names.
    "do_sample": [],
    "top_k": [0, -1],
    "min_p": [0],
    "top_h": [],
    "typical_p": [1],
    "epsilon_cutoff": [0],
    "eta_cutoff": [0],
    "repetition_penalty": [1],
    "no_repeat_ngram_size": [0],
    "min_new_tokens": [0],
    "bad_words_ids": [[]],
    "sequence_bias": [[]],
    "suppress_tokens": [[]],
    "begin_suppress_tokens": [[]],
    "exponential_decay_length_penalty": [],
    "guidance_scale": [1],
    "watermarking_config": [],
    "max_time": [],
    "num_beams": [1],
    "length_penalty": [1],
    "early_stopping": [False],
}


class StreamOptions(Body):
    include_usage: bool = False


class GenerationBody(Body):
    model: str | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    stop: Annotated[
        list[Annotated[str, Field(max_length=1024)]],
        BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    ] = Field([], max_length=64)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 64)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def refuse_unhonoured(self) -> None:
        for name, value in (self.model_extra or {}).items():
            # `logprobs: 0` asks for something, and `logprobs: false` does not.
            if name in NOT_HONOURED and not any(
                value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
                for neutral in NOT_HONOURED[name]
            ):
                raise unsupported(name)


def start_reply(
    offer: Offer, body: GenerationBody, prompt: Sequence[int], *, param: str, default_limit: int | None, continues: bool
) -> Events:
    """Check all that can be checked. The work starts when the events are first read.

    `param` is the field that the prompt came from, and `continues` says that the reply's text joins its text.
    """
    model, engine = offer.model, offer.engine
    if not prompt:
        raise invalid(param, f"'{param}' is empty, and this model has no token to start from.")
    if outside := [token for token in prompt if not 0 <= token < model.ends.vocabulary]:
        raise invalid(param, f"'{param}' has the token {outside[0]}; the model's are 0 to {model.ends.vocabulary - 1}.")
    asked = next((n for n in (body.max_completion_tokens, body.max_tokens) if n is not None), default_limit)
    limit = reply_limit(len(prompt), asked, engine.context, param)
    engine.check_ready(len(prompt), limit)
    config = sampling_config(model.defaults, body.temperature, body.top_p)
    tokens = engine.generate(prompt, limit, Sampler(model.ends.model, config, len(prompt), body.seed), model.end_tokens)
    return reply_events(tokens, Detokenizer(model.tokenizer, prompt if continues else ()), body.stop, len(prompt))
