"""The innermost loop of every matrix product, as LLVM vector code that becomes AVX or NEON.

A panel holds the weights of 16 outputs, [depth, 16], so that it is read front to back. A tile multiplies
a few rows of input by a few panels and keeps its sums in registers. Every sum runs over the depth in
order, whatever the tile's shape: a row's result does not depend on the rows that it is batched with.

numba has no 16-bit floats, so uint16 arrays hold bfloat16 and int16 arrays hold float16. Quantized
panels are a series of groups: two rows of bytes with the 16 outputs' bfloat16 scales, then the codes of 32
steps. int8 arrays hold one step in a row, and uint8 arrays two, the first in the low halves.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from swarm_core.kernels.compiling import instruction

GROUP = 32

PANEL = 16
MAX_ROWS = 6
SCALE_ROWS = 2
# The (rows, panels) whose sums fit the registers: 12 of AVX2's 16, and 24 of the 32 of NEON or AVX-512.
NARROW_SHAPES = [(1, 4), (1, 2), (2, 2), *((rows, 1) for rows in range(1, MAX_ROWS + 1))]
WIDE_SHAPES = [(rows, count) for rows in range(1, MAX_ROWS + 1) for count in (4, 2, 1)]

FLOAT, WORD, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, WORDS = ir.VectorType(FLOAT, PANEL), ir.VectorType(WORD, PANEL)


def _is_wide(context: Any) -> bool:
    return "+avx512f" in context.codegen().magic_tuple()[2]


@instruction
def most_panels(_: Any, rows: Any) -> Any:
    """That a tile of this many rows can take. Half as many will do too."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if _is_wide(context):
            return LONG(4)
        one, two = (builder.icmp_signed("==", values[0], LONG(rows)) for rows in (1, 2))
        return builder.select(one, LONG(4), builder.select(two, LONG(2), LONG(1)))

    return types.intp(types.intp), emit


@instruction
def multiply_tile(_: Any, x: Any, panels: Any, out: Any, add: Any, ahead: Any, pace: Any) -> Any:
    """out[rows, 16 * n] = x[rows, depth] @ panels[n, depth, 16], or += with `add`. See `most_panels` for n.

    Meanwhile it prefetches `pace` bytes for each step of depth, starting `ahead` bytes past each panel's start.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        tile = _Tile(context, builder, signature, values)
        done = builder.append_basic_block("done")
        shape = builder.add(builder.mul(tile.x.shape[0], LONG(100)), tile.panels.shape[0])
        switch = builder.switch(shape, done)
        for rows, count in WIDE_SHAPES if _is_wide(context) else NARROW_SHAPES:
            case = builder.append_basic_block(f"tile{rows}x{count}")
            switch.add_case(LONG(rows * 100 + count), case)
            builder.position_at_end(case)
            tile.emit(rows, count)
            builder.branch(done)
        builder.position_at_end(done)
        return context.get_dummy_value()

    return types.none(x, panels, out, types.boolean, types.intp, types.intp), emit


class _Operand:
    """An array whose last axis is contiguous."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, array.shape)
        self._builder, self._data = builder, array.data
        self._stride = builder.extract_value(array.strides, 0)

    def at(self, row: int, column: Any) -> Any:
        start = cgutils.pointer_add(self._builder, self._data, self._builder.mul(self._stride, LONG(row)))
        return self._builder.gep(start, [column])


class _Tile:
    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.builder = builder
        self.x, self.panels, self.out = (_Operand(context, builder, signature.args[i], values[i]) for i in range(3))
        self.add, self.ahead, self.pace = values[3:]
        self.stored = signature.args[1].dtype
        triple, _, features = context.codegen().magic_tuple()
        self.converts_halves = not triple.startswith("x86") or "+f16c" in features
        self.in_pairs = self.stored == types.uint16 and not _is_wide(context)

    def emit(self, rows: int, count: int) -> None:
        builder = self.builder
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(count)] for _ in range(rows)]
        if self.stored in (types.int8, types.uint8):
            self._quantized_steps(sums, range(count))
        else:
            with cgutils.for_range(builder, self.x.shape[1]) as step:
                self._prefetch(range(count), step.index)
                self._multiply(sums, step.index, [self._widen(self._row(panel, step.index)) for panel in range(count)])
        for row in range(rows):
            for panel, total in enumerate(sums[row]):
                self._store(builder.load(total), self.out.at(row, LONG(panel * PANEL)))

    def _quantized_steps(self, sums: list[list[Any]], panels: range) -> None:
        """A group's codes are summed as they are, and its scale is applied once."""
        builder, halves = self.builder, self.stored == types.uint8
        code_rows = GROUP // 2 if halves else GROUP
        with cgutils.for_range(builder, builder.udiv(self.x.shape[1], LONG(GROUP))) as group:
            top = builder.mul(group.index, LONG(SCALE_ROWS + code_rows))
            parts = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in panels] for _ in sums]
            with cgutils.for_range(builder, LONG(code_rows // 4)) as line:  # Four rows are a cache line.
                first = builder.mul(line.index, LONG(4))
                step = builder.add(builder.mul(group.index, LONG(GROUP)), builder.mul(first, LONG(1 + halves)))
                self._prefetch(panels, step)
                for row in range(4):
                    at = builder.add(builder.add(top, first), LONG(SCALE_ROWS + row))
                    stored = (self._load(self._row(panel, at), ir.VectorType(ir.IntType(8), PANEL)) for panel in panels)
                    for codes, factor in self._codes([builder.sext(one, WORDS) for one in stored], len(sums)):
                        self._multiply(parts, step, [builder.sitofp(code, FLOATS) for code in codes], factor)
                        step = builder.add(step, LONG(1))
            for panel in panels:
                scale = self._bfloats(self._row(panel, top))
                for totals, part in zip(sums, parts, strict=True):
                    self._add_product(totals[panel], builder.load(part[panel]), scale)

    def _codes(self, words: list[Any], rows: int) -> list[tuple[list[Any], float]]:
        """For each step in these bytes: the panels' codes, and a power of two to multiply the input by."""
        if self.stored == types.int8:
            return [(words, 1)]

        def shifted(shift: Any, values: list[Any], bits: int) -> list[Any]:
            return [shift(value, WORDS([bits] * PANEL)) for value in values]

        low, high = shifted(self.builder.shl, words, 28), shifted(self.builder.ashr, words, 4)
        # With few rows, scaling their inputs is less work than shifting each panel's codes back down.
        return [(low, 2.0**-28) if rows < len(words) else (shifted(self.builder.ashr, low, 28), 1), (high, 1)]

    def _multiply(self, sums: list[list[Any]], step: Any, weights: Sequence[Any], factor: float = 1) -> None:
        builder = self.builder
        for row, totals in enumerate(sums):
            one = builder.insert_element(FLOATS(None), builder.load(self.x.at(row, step)), WORD(0))
            inputs = self._shuffle(one, one, [0] * PANEL)
            inputs = inputs if factor == 1 else builder.fmul(inputs, FLOATS([factor] * PANEL))
            for weight, total in zip(weights, totals, strict=True):
                self._add_product(total, weight, inputs)

    def _add_product(self, total: Any, one: Any, other: Any) -> None:
        self.builder.store(self._call(f"llvm.fmuladd.v{PANEL}f32", FLOATS, one, other, self.builder.load(total)), total)

    def _row(self, panel: int, row: Any) -> Any:
        return self.panels.at(panel, self.builder.mul(row, LONG(PANEL)))

    def _bfloats(self, address: Any) -> Any:
        words = self.builder.zext(self._load(address, ir.VectorType(ir.IntType(16), PANEL)), WORDS)
        return self.builder.bitcast(self.builder.shl(words, WORDS([16] * PANEL)), FLOATS)

    def _widen(self, address: Any) -> Any:
        """16 weights as float32."""
        builder = self.builder
        if self.stored == types.float32:
            return self._load(address, FLOATS)
        if self.stored == types.uint16 and not self.in_pairs:
            return self._bfloats(address)
        if self.in_pairs:
            # One shift gives the even outputs and one mask the odd. `_store` puts them back in order.
            words = ir.VectorType(WORD, PANEL // 2)
            pairs = self._load(address, words)
            even, odd = builder.shl(pairs, words([16] * 8)), builder.and_(pairs, words([-0x10000] * 8))
            return builder.bitcast(self._shuffle(even, odd, list(range(PANEL))), FLOATS)
        if self.converts_halves:
            return builder.fpext(self._load(address, ir.VectorType(ir.HalfType(), PANEL)), FLOATS)
        # Without F16C, as in many virtual machines: move the fields into place, then correct the exponent's bias.
        bits = builder.sext(self._load(address, ir.VectorType(ir.IntType(16), PANEL)), WORDS)
        bits = builder.and_(builder.shl(bits, WORDS([13] * PANEL)), WORDS([~0x70000000] * PANEL))
        return builder.fmul(builder.bitcast(bits, FLOATS), FLOATS([2.0**112] * PANEL))

    def _store(self, total: Any, address: Any) -> None:
        builder = self.builder
        if self.in_pairs:
            total = self._shuffle(total, total, [lane // 2 + lane % 2 * 8 for lane in range(PANEL)])
        total = builder.select(self.add, builder.fadd(total, self._load(address, FLOATS)), total)
        builder.store(total, builder.bitcast(address, FLOATS.as_pointer()), align=1)

    def _prefetch(self, panels: range, step: Any) -> None:
        offset = self.builder.add(self.ahead, self.builder.mul(step, self.pace))
        for panel in panels:
            address = cgutils.pointer_add(self.builder, self.panels.at(panel, LONG(0)), offset, cgutils.voidptr_t)
            self._call("llvm.prefetch.p0", ir.VoidType(), address, WORD(0), WORD(2), WORD(1))

    def _load(self, address: Any, kind: Any) -> Any:
        return self.builder.load(self.builder.bitcast(address, kind.as_pointer()), align=1)

    def _shuffle(self, first: Any, second: Any, lanes: list[int]) -> Any:
        return self.builder.shuffle_vector(first, second, ir.VectorType(WORD, len(lanes))(lanes))

    def _call(self, name: str, returns: Any, *values: Any) -> Any:
        kind = ir.FunctionType(returns, [value.type for value in values])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), values)
