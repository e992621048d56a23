"""A span of Llama-shaped layers in one kernel call."""

from typing import NamedTuple

import numpy as np

from swarm_core.kernels.attention import PAGE_TOKENS, attend, remember
from swarm_core.kernels.compiling import Array, entry_point, kernel
from swarm_core.kernels.matmul import PRODUCT_ROWS, shared_product
from swarm_core.kernels.rowwise import add_bias, gate_with_silu, rms_norm, rotate
from swarm_core.kernels.team import first_task, next_task

PHASES, PRODUCTS = 5, 4  # In a layer.


class Layers(NamedTuple):
    """Weights, stacked by layer. A vector that the model lacks has length zero.

    Matrices are descriptions, [layers, parts]. Those that share an input are parts of one product, and each part's
    outputs start on a panel.
    """

    qkv: Array
    output: Array
    gate_up: Array
    down: Array
    qkv_bias: Array
    attention_norm: Array
    mlp_norm: Array
    query_norm: Array
    key_norm: Array
    windows: Array  # How many tokens each layer sees, its own included.
    heads: int
    kv_heads: int
    head_dim: int
    key_column: int
    value_column: int
    epsilon: np.float32


class Cache(NamedTuple):
    keys: Array  # [layers, kv_heads, pages, ...]
    values: Array


class Rows(NamedTuple):
    """Where each token of a pass belongs."""

    positions: Array  # [tokens]
    sessions: Array  # [tokens], a row of `pages`
    pages: Array  # [sessions, pages]
    cos: Array  # [tokens, head_dim / 2]
    sin: Array
    runs: Array  # [runs + 1], the bounds of the runs of one session's tokens that attend together


class Scratch(NamedTuple):
    inputs: Array  # [forms, tokens, bytes], for a product
    normed: Array  # [tokens, ...]
    qkv: Array
    attended: Array
    gate_up: Array
    gated: Array
    queries: Array  # [members, rows of a run, ...]
    scores: Array
    mixed: Array


def board_rows(layers: int, members: int) -> int:
    return layers * (PHASES + PRODUCTS * (PRODUCT_ROWS + members))


@entry_point
def run_layers(
    board: Array,
    member: int,
    first: int,
    end: int,
    hidden: Array,
    layers: Layers,
    cache: Cache,
    rows: Rows,
    to: Scratch,
) -> None:
    """Take `hidden`, [tokens, width padded to panels], through layers first..end in place."""
    members, add, store = len(to.scores), np.bool_(True), np.bool_(False)
    for layer in range(first, end):
        phases = board[(layer - first) * (len(board) // (end - first)) :]
        products = phases[PHASES:]
        _normalize(phases[0], hidden, layers.attention_norm[layer], layers.epsilon, to.normed)
        shared_product(products, member, members, to.normed, layers.qkv[layer], to.inputs, to.qkv, store)
        _place(phases[1], layer, layers, cache, rows, to.qkv)
        _attend(phases[2], member, layer, layers, cache, rows, to)
        products = products[PRODUCT_ROWS + members :]
        shared_product(products, member, members, to.attended, layers.output[layer], to.inputs, hidden, add)
        _normalize(phases[3], hidden, layers.mlp_norm[layer], layers.epsilon, to.normed)
        products = products[PRODUCT_ROWS + members :]
        shared_product(products, member, members, to.normed, layers.gate_up[layer], to.inputs, to.gate_up, store)
        _gate(phases[4], to.gate_up, to.gated)
        products = products[PRODUCT_ROWS + members :]
        shared_product(products, member, members, to.gated, layers.down[layer], to.inputs, hidden, add)


@kernel
def _normalize(phase: Array, hidden: Array, weight: Array, epsilon: np.float32, out: Array) -> None:
    row = first_task(phase, len(hidden))
    while row >= 0:
        rms_norm(hidden[row], weight, epsilon, out[row])
        row = next_task(phase, len(hidden))


@kernel
def _gate(phase: Array, gate_up: Array, out: Array) -> None:
    row = first_task(phase, len(out))
    while row >= 0:
        gate_with_silu(gate_up[row], gate_up[row][gate_up.shape[1] // 2 :], out[row])
        row = next_task(phase, len(out))


@kernel
def _place(phase: Array, layer: int, layers: Layers, cache: Cache, rows: Rows, qkv: Array) -> None:
    """Give queries and keys their positions, and put keys and values in the cache.

    A task is a KV head with its queries, so no two threads write to one cache line of a page.
    """
    size, group = layers.head_dim, layers.heads // layers.kv_heads
    head = first_task(phase, layers.kv_heads)
    while head >= 0:
        for row in range(len(qkv)):
            for index in range(head * group, (head + 1) * group):
                _prepare(qkv[row], index * size, layer, layers, layers.query_norm[layer], rows.cos[row], rows.sin[row])
            key_at, value_at = layers.key_column + head * size, layers.value_column + head * size
            _prepare(qkv[row], key_at, layer, layers, layers.key_norm[layer], rows.cos[row], rows.sin[row])
            value = qkv[row][value_at : value_at + size]
            add_bias(value, layers.qkv_bias[layer][value_at : value_at + size])
            position = rows.positions[row]
            page = rows.pages[rows.sessions[row], position // PAGE_TOKENS]
            keys, values = cache.keys[layer, head, page], cache.values[layer, head, page]
            remember(qkv[row][key_at : key_at + size], value, keys, values, position % PAGE_TOKENS)
        head = next_task(phase, layers.kv_heads)


@kernel
def _prepare(qkv: Array, column: int, layer: int, layers: Layers, norm: Array, cos: Array, sin: Array) -> None:
    head = qkv[column : column + layers.head_dim]
    add_bias(head, layers.qkv_bias[layer][column : column + layers.head_dim])
    if len(norm):
        rms_norm(head, norm, layers.epsilon, head)
    rotate(head, cos, sin)


@kernel
def _attend(phase: Array, member: int, layer: int, layers: Layers, cache: Cache, rows: Rows, to: Scratch) -> None:
    size, group = layers.head_dim, layers.heads // layers.kv_heads
    scale = np.float32(1 / np.sqrt(size))
    runs = len(rows.runs) - 1
    task = first_task(phase, runs * layers.kv_heads)
    while task >= 0:
        head, run = task // runs, task % runs
        top = rows.runs[run]
        count = (rows.runs[run + 1] - top) * group
        queries, mixed = to.queries[member][:count], to.mixed[member][:count]
        for i in range(count):
            source = to.qkv[top + i // group][(head * group + i % group) * size :]
            for j in range(size):
                queries[i, j] = source[j] * scale
        keys, values, pages = cache.keys[layer, head], cache.values[layer, head], rows.pages[rows.sessions[top]]
        attend(
            queries, group, rows.positions[top], layers.windows[layer], keys, values, pages, to.scores[member], mixed
        )
        for i in range(count):
            target = to.attended[top + i // group][(head * group + i % group) * size :]
            for j in range(size):
                target[j] = mixed[i, j]
        task = next_task(phase, runs * layers.kv_heads)
