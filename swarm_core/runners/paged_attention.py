"""The attention function that the generic runner gives to transformers. It reads and writes our cache."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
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
        self._first_rows = list(accumulate((segment.size for segment in self._segments), initial=0))
        self._pages: dict[int, Tensor] = {}
        single = {row: one for row, one in zip(self._first_rows, self._segments, strict=False) if one.size == 1}
        # One long session would make padding most of the work, so such go by themselves.
        most = 2 * statistics.median([len(one.pages) for one in single.values()] or [0])
        alike = {row: one for row, one in single.items() if len(one.pages) <= most}
        self._together = _Decoders(alike, device) if len(alike) > 1 else None
        self.positions = torch.tensor([at for one in segments for at in range(one.start, one.end)], device=device)
        slots = torch.tensor([slot for segment in segments for slot in segment.slots], device=device)
        self._slots = (slots // PAGE_TOKENS, slots % PAGE_TOKENS)

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        keys, values = self._cache[layer]
        keys[self._slots], values[self._slots] = key.to(keys.dtype), value.to(values.dtype)
        results = query.new_empty(*query.shape[:2], value.shape[2])
        plain = options.softcap is None and options.sinks is None
        if together := self._together if plain else None:
            results[together.rows] = together.attend(query, keys, values, options)
        for segment, row in zip(self._segments, self._first_rows, strict=False):
            if together and segment in together.segments:
                continue
            pages, own = self._pages_of(row, segment), query[row : row + segment.size]
            first = max(0, segment.start + 1 - options.window) if options.window else 0
            first_page, skipped = divmod(first, PAGE_TOKENS)
            seen = (
                stored[pages[first_page:]].flatten(0, 1)[skipped : skipped + segment.end - first]
                for stored in (keys, values)
            )
            results[row : row + segment.size] = _attend(own, next(seen), next(seen), options)
        return results

    def _pages_of(self, row: int, segment: Segment) -> Tensor:
        if row not in self._pages:
            self._pages[row] = torch.tensor(segment.pages, device=self.positions.device)
        return self._pages[row]


class _Decoders:
    """Sessions with one new token each, padded to one length so that a device attends for all in one call."""

    def __init__(self, by_row: dict[int, Segment], device: torch.device) -> None:
        self.segments, self.rows = list(by_row.values()), torch.tensor(list(by_row), device=device)
        most = max(len(segment.pages) for segment in self.segments)
        self._pages = torch.tensor(
            [[*one.pages, *[0] * (most - len(one.pages))] for one in self.segments], device=device
        )
        positions = torch.tensor([segment.start for segment in self.segments], device=device)
        self._ages = positions[:, None] - torch.arange(most * PAGE_TOKENS, device=device)  # [sessions, slots]

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: Options) -> Tensor:
        seen = (self._ages >= 0) & (self._ages < (options.window or self._ages.shape[1]))
        # Unused slots may hold anything, NaN included, which a mask alone would let through.
        key, value = (
            stored[self._pages].flatten(1, 2).masked_fill_(~seen[:, :, None, None], 0).transpose(1, 2)
            for stored in (keys, values)
        )
        grouped = query[self.rows].view(len(seen), key.shape[1], -1, query.shape[2])
        return scaled_dot_product_attention(grouped, key, value, seen[:, None, None], scale=options.scaling).flatten(
            1, 2
        )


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
