"""Causal attention over a paged cache.

Keys and values are stored as panels, so both of attention's products are the matrix kernel's. For one
layer and one KV head, keys are [pages, PAGE_TOKENS / 16, head_dim, 16 tokens] and values are
[pages, head_dim / 16, PAGE_TOKENS, 16 dimensions].
"""

import numpy as np

from swarm_core.kernels.compiling import Array, kernel
from swarm_core.kernels.memory import address_of
from swarm_core.kernels.rowwise import softmax
from swarm_core.kernels.tile import float_product
from swarm_core.kernels.vectors import PANEL

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@kernel
def remember(key: Array, value: Array, page_keys: Array, page_values: Array, slot: int) -> None:
    for i in range(len(key)):
        page_keys[slot // PANEL, i, slot % PANEL] = key[i]
        page_values[i // PANEL, slot, i % PANEL] = value[i]


@kernel
def attend(
    queries: Array,  # [tokens * group, head_dim], scaled; a token's heads are neighbours
    group: int,
    position: int,  # of the first token
    window: int,
    keys: Array,
    values: Array,
    pages: Array,
    scores: Array,  # scratch, [at least tokens * group, whole pages]
    out: Array,  # [tokens * group, head_dim padded to panels]
) -> None:
    rows = len(queries)
    end = position + rows // group
    first_page, end_page = max(0, position + 1 - window) // PAGE_TOKENS, -(-end // PAGE_TOKENS)
    for page in range(first_page, end_page):
        upcoming = address_of(keys[pages[page + 1]]) if page + 1 < end_page else address_of(values[pages[first_page]])
        float_product(queries, keys[pages[page]], scores[:rows, page * PAGE_TOKENS :], np.bool_(False), upcoming)
    for row in range(rows):
        seen_end = position + row // group + 1
        seen_start = max(0, seen_end - window)
        weights = scores[row]
        softmax(weights[seen_start:seen_end])
        weights[first_page * PAGE_TOKENS : seen_start] = 0
        weights[seen_end:end] = 0
    for page in range(first_page, end_page):
        # Slots past `end` may hold another session's leftovers, so they are not even multiplied by zero.
        seen = scores[:rows, page * PAGE_TOKENS : min((page + 1) * PAGE_TOKENS, end)]
        upcoming = address_of(values[pages[min(page + 1, end_page - 1)]])
        float_product(seen, values[pages[page]], out, np.bool_(page > first_page), upcoming)
