"""The attention function that the generic runner gives to transformers. It reads and writes our cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from swarm_core.kernels.attention import PAGE_TOKENS
from swarm_core.models.skeleton import sliding_window
from swarm_core.runners.interface import Segment

NAME = "swarmgate_pages"


class Options(NamedTuple):
    scaling: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # [heads]


class Attention(Protocol):
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """All tensors are [tokens, heads, head_dim]."""


# Not an argument, since some models pass nothing of their caller's down to attention.
_current: ContextVar[Attention] = ContextVar("attention")


@contextmanager
def attending_with(attention: Attention) -> Iterator[None]:
    token = _current.set(attention)
    try:
        yield
    finally:
        _current.reset(token)


def _from_transformers(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **given: Any) -> Any:
    options = Options(
        given.get("scaling") or query.shape[-1] ** -0.5,
        sliding_window(module.config, module.layer_idx, given.get("sliding_window")),
        given.get("softcap"),
        given.get("s_aux"),
    )
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return _current.get()(module.layer_idx, query, key, value, options)[None], None


AttentionInterface.register(NAME, _from_transformers)


class PagedAttention:
    """Attention for one pass. `cache` gives each layer's keys and values, [pages, PAGE_TOKENS, heads, head_dim]."""

    def __init__(self, cache: dict[int, tuple[Tensor, Tensor]], segments: Sequence[Segment], device: torch.device):
        self._cache, self._segments = cache, [segment for segment in segments if segment.size]
        self._pages = [torch.tensor(segment.pages, device=device) for segment in self._segments]
        self.positions = torch.tensor([at for one in segments for at in range(one.start, one.end)], device=device)
        slots = torch.tensor([slot for segment in segments for slot in segment.slots], device=device)
        self._slots = (slots // PAGE_TOKENS, slots % PAGE_TOKENS)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        keys, values = self._cache[layer]
        keys[self._slots], values[self._slots] = key.to(keys.dtype), value.to(values.dtype)
        queries = query.split([segment.size for segment in self._segments])  # type: ignore[no-untyped-call]
        results = []
        for segment, pages, own in zip(self._segments, self._pages, queries, strict=True):
            first = max(0, segment.start + 1 - options.window) if options.window else 0
            first_page, skipped = divmod(first, PAGE_TOKENS)
            seen = (
                stored[pages[first_page:]].flatten(0, 1)[skipped : skipped + segment.end - first]
                for stored in (keys, values)
            )
            results.append(_attend(own, next(seen), next(seen), options))
        return torch.cat(results)


def _attend(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """Causal attention of the last len(query) tokens."""
    (count, heads, _), (length, kv_heads, _) = query.shape, key.shape
    group = heads // kv_heads
    # The heads that share a KV head become further rows, so keys and values are not repeated.
    query = query.unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)  # type: ignore[no-untyped-call]
    key, value = key.transpose(0, 1), value.transpose(0, 1)
    mask = None
    if count > 1:
        positions = torch.arange(length, device=key.device)
        age = positions[-count:].repeat_interleave(group)[:, None] - positions
        mask = (age >= 0) & (age < (options.window or length))
    if options.softcap is None and options.sinks is None:
        mixed = scaled_dot_product_attention(query[None], key[None], value[None], mask, scale=options.scaling)[0]
    else:
        scores = (query @ key.mT).float() * options.scaling
        if options.softcap is not None:
            scores = torch.tanh(scores / options.softcap) * options.softcap
        if mask is not None:
            scores = scores.masked_fill(~mask, -torch.inf)
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks.view(kv_heads, group).repeat(1, count)[..., None]], -1)
        mixed = scores.softmax(-1)[..., :length].to(value.dtype) @ value
    return mixed.reshape(kv_heads, count, group, -1).transpose(0, 1).flatten(1, 2)
