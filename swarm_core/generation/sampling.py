"""Pick tokens as transformers' `generate()` does."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig

from swarm_core.models.internals import logits_processors

MIN_TEMPERATURE = 1e-5  # Below this, dividing by it overflows, and the result would be the largest logit anyway.


def model_defaults(folder: Path, config: PreTrainedConfig) -> GenerationConfig:
    """The model's own settings. Those that it leaves out stay None, so transformers' `top_k` of 50 never applies."""
    if (folder / "generation_config.json").is_file():
        return GenerationConfig.from_pretrained(folder)
    return GenerationConfig.from_model_config(config)


def sampling_config(defaults: GenerationConfig, temperature: float | None, top_p: float | None) -> GenerationConfig:
    """The request wins over the model's defaults, which win over OpenAI's: sampling, at a temperature of 1."""
    config: Any = copy.deepcopy(defaults)
    asked = {name: value for name, value in (("temperature", temperature), ("top_p", top_p)) if value is not None}
    vars(config).update(asked)
    cold = config.temperature is not None and config.temperature < MIN_TEMPERATURE
    config.do_sample = not cold and (bool(asked) or config.do_sample is not False)
    # One sequence, whose length is the request's business; guidance would call the model itself.
    config.num_beams, config.guidance_scale, config.forced_eos_token_id = 1, None, None
    return config  # type: ignore[no-any-return]


class Sampler:
    """For one sequence. With a seed it draws what `torch.manual_seed(seed)` and then `generate()` would."""

    def __init__(self, model: Any, config: GenerationConfig, prompt_length: int, seed: int | None) -> None:
        self._processors = logits_processors(model, config, prompt_length)
        self._random = torch.Generator() if config.do_sample else None
        if self._random and seed is None:
            self._random.seed()
        elif self._random and seed is not None:
            self._random.manual_seed(seed)

    def pick(self, tokens: Sequence[int], logits: Tensor) -> int:
        """The token after `tokens`, from `logits`, [vocabulary]."""
        scores: Any = logits[None]
        if self._processors:
            scores = self._processors(torch.tensor([tokens]), scores)  # type: ignore[arg-type]
        best = int(scores.numpy().argmax())  # A NaN counts as the largest.
        if not scores[0, best].isfinite():
            raise ValueError("the model's scores are not finite")
        if self._random is None:
            return best
        return int(torch.multinomial(scores.softmax(-1), 1, generator=self._random))
