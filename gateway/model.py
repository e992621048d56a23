"""A model as the gateway holds it: tokenizer, chat template, defaults, and the two ends."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from transformers import AutoTokenizer

from gateway.prompts.chat import ChatTemplate
from swarm_core.errors import SwarmgateError, first_line
from swarm_core.generation.sampling import model_defaults
from swarm_core.kernels.team import Team
from swarm_core.models.checkpoint import Checkpoint
from swarm_core.models.ends import Ends
from swarm_core.progress import Progress


class Model:
    def __init__(self, checkpoint: Checkpoint, team: Team, progress: Progress) -> None:
        self.id, self.fingerprint = checkpoint.name, checkpoint.fingerprint
        self.created = int(time.time())
        folder = checkpoint.files.tokenizer_folder()
        try:
            self.defaults = model_defaults(folder, checkpoint.config)
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            # With no files to read, some tokenizer classes make an empty vocabulary and say nothing.
            if len(self.tokenizer) <= len(self.tokenizer.all_special_ids) + 1:
                raise ValueError("it has no vocabulary")
        except Exception as error:  # Each tokenizer class fails in its own way.
            raise SwarmgateError(
                f"Can't load the tokenizer or generation config of {self.id}: {first_line(error)}. "
                "Use a copy of the model that has tokenizer.json."
            ) from error
        # One thread, since encoding switches the tokenizer's settings back and forth.
        self._encoding = ThreadPoolExecutor(1, "encoding")
        self.longest_token = max(map(len, self.tokenizer.get_vocab()))
        self.template = ChatTemplate(self.tokenizer) if self.tokenizer.chat_template else None
        # Checkpoints often list an end token in only one of these.
        listed = [
            getattr(source, "eos_token_id", None) for source in (checkpoint.config, self.defaults, self.tokenizer)
        ]
        self.end_tokens = {
            token for one in listed if one is not None for token in (one if isinstance(one, list) else [one])
        }
        self.ends = Ends(checkpoint, team, progress)

    async def encode(self, encoder: Callable[..., list[int]], *arguments: Any) -> list[int]:
        """Call a function that uses the tokenizer, off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._encoding, encoder, *arguments)
