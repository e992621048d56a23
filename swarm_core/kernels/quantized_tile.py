"""The innermost loop of a product with quantized weights, written once for every form.

A panel holds 16 outputs as a series of blocks. A block is its 16 scales, its 16 offsets, and then a step for each 32
weights of depth. A step is the scales and offsets of its groups, 16 bytes each, and then its planes of codes. A plane
of w bits is w vectors of 16 words. Each byte of its first vector has a field from each of the first 8 / w quads,
lowest first, and so on. What a form lacks is left out.

Sums within a group are exact integers, and the groups are added in order, whatever the tile's shape. So a row's result
does not depend on the rows that it is batched with.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from swarm_core.formats.quantized import FLOAT16, FLOAT32, PLANES, Form
from swarm_core.kernels.compiling import instruction
from swarm_core.kernels.dots import best_dots
from swarm_core.kernels.rounding import MINUS_CODES_AT, RECORD_BYTES, RECORD_INPUTS, SCALE_AT, VALUES_AT
from swarm_core.kernels.vectors import BYTE, FLOAT, FLOATS, LONG, PANEL, WORD, WORDS, Vectors

STEP, QUAD, LINE = RECORD_INPUTS, 4, 64
EACH_BYTE = 0x01010101


def tile_for(form: Form) -> Callable[..., Any]:
    @instruction
    def multiply_tile(_: Any, x: Any, panels: Any, out: Any, add: Any, ahead: Any, pace: Any) -> Any:
        """Set or add to `out` the product of some rows and some panels, as many as `Dots.tile_panels` allows.

        `x` is (address, rows, bytes between them), `panels` is (address, count, bytes between them, blocks), and `out`
        is (address, bytes between rows). Meanwhile it prefetches from `ahead` bytes past each panel's start, `pace`
        sixteenths as fast as it reads.
        """

        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            tile = _Tile(form, Vectors(context, builder), values)
            done = builder.append_basic_block("done")
            switch = builder.switch(tile.rows, done)
            for rows, count in enumerate(tile.dots.tile_panels, 1):
                case = builder.append_basic_block(f"rows{rows}")
                switch.add_case(LONG(rows), case)
                builder.position_at_end(case)
                tile.emit(rows, count)
                builder.branch(done)
            builder.position_at_end(done)
            return context.get_dummy_value()

        x, panels, out = (types.UniTuple(types.int64, size) for size in (3, 4, 2))
        return types.none(x, panels, out, types.boolean, types.int64, types.int64), emit

    return multiply_tile


class _Tile:
    def __init__(self, form: Form, vectors: Vectors, values: Any) -> None:
        self.form, self.vectors, self.builder = form, vectors, vectors.builder
        x, panels, out = (cgutils.unpack_tuple(self.builder, value) for value in values[:3])
        (self.x, self.rows, self.x_stride), (self.out, self.out_stride) = x, out
        self.panels, self.count, self.panel_stride, self.blocks = panels
        self.add, self.ahead, self.pace = values[3:]

        # The dot products take unsigned weights, or signed ones, and `zero` makes up the difference.
        self.zero = 1 << (-min(form.table) - 1).bit_length() if form.table else form.zero
        largest = max(form.table) + self.zero if form.table else (1 << form.bits) - 1
        self.dots = best_dots(vectors.target)(vectors, largest)
        self.zero -= 128 * self.dots.are_signed
        self.scale_bytes = PANEL * form.scale_type.itemsize
        self.header_bytes = self.scale_bytes * (1 + form.has_offsets)
        self.codes_at = STEP // form.group * form.group_bytes * PANEL
        self.step_bytes = self.codes_at + form.bits * LINE

    def emit(self, rows: int, count: int) -> None:
        builder, vectors, form = self.builder, self.vectors, self.form
        # With too few panels left, the last one is multiplied again in the others' place.
        last = builder.sub(self.count, LONG(1))
        places = [
            vectors.call("llvm.smin.i64", LONG, LONG(panel), last) if panel else LONG(0) for panel in range(count)
        ]
        panels = [vectors.offset(self.panels, place, self.panel_stride) for place in places]
        starts = [vectors.offset(self.x, row, self.x_stride) for row in range(rows)]
        sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in panels] for _ in starts]
        with cgutils.for_range(builder, self.blocks) as block:
            top = builder.mul(block.index, LONG(form.block_bytes * PANEL))
            headers = [vectors.offset(panel, top) for panel in panels]
            with cgutils.for_range(builder, LONG(form.block // STEP)) as step:
                at = vectors.offset(top, step.index, self.step_bytes)
                self._prefetch(panels, at)
                depth = vectors.offset(step.index, block.index, form.block // STEP)
                inputs = [vectors.offset(row, depth, 4 * STEP if form.is_float else RECORD_BYTES) for row in starts]
                steps = [vectors.offset(vectors.offset(panel, at), self.header_bytes) for panel in panels]
                (self._float_step if form.is_float else self._integer_step)(sums, inputs, headers, steps)
        for row, totals in enumerate(sums):
            targets = [vectors.offset(vectors.offset(self.out, row, self.out_stride), at, 4 * PANEL) for at in places]
            earlier = [vectors.load(FLOATS, target) for target in targets]
            for total, before, target in zip(map(builder.load, totals), earlier, targets, strict=True):
                vectors.store(builder.select(self.add, builder.fadd(total, before), total), target)

    def _integer_step(self, sums: list[list[Any]], records: list[Any], headers: list[Any], steps: list[Any]) -> None:
        builder, vectors, form = self.builder, self.vectors, self.form
        for group in range(STEP // form.group):
            place = 0 if form.group == STEP else 4 + 4 * group  # Of this group among a record's sums.
            starts = [
                builder.mul(vectors.splat(vectors.load(WORD, record, MINUS_CODES_AT + place)), WORDS(self.zero))
                for record in records
            ]
            products = self.dots.add_up(
                [[start] * len(steps) for start in starts],
                range(group * form.group // QUAD, (group + 1) * form.group // QUAD),
                lambda quad: [self._weights(step, quad) for step in steps],
                lambda row, quad, kind: vectors.load(kind, records[row], QUAD * quad),
            )
            factors = list(map(partial(self._scale_and_offset, group), headers, steps))
            for record, totals, own in zip(records, sums, products, strict=True):
                input_scale = vectors.splat(vectors.load(FLOAT, record, SCALE_AT))
                for total, product, (scale, offset) in zip(totals, own, factors, strict=True):
                    self._add_product(total, builder.fmul(builder.sitofp(product, FLOATS), scale), input_scale)
                    if offset is not None:
                        self._add_product(total, offset, vectors.splat(vectors.load(FLOAT, record, VALUES_AT + place)))

    def _float_step(self, sums: list[list[Any]], rows: list[Any], headers: list[Any], steps: list[Any]) -> None:
        """8-bit floats are no integers, so they are widened and multiply activations that were not rounded."""
        builder, vectors = self.builder, self.vectors
        parts = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in steps] for _ in rows]
        with cgutils.for_range(builder, LONG(STEP // QUAD)) as quad:
            codes = [vectors.load(WORDS, vectors.offset(step, quad.index, LINE)) for step in steps]
            for byte in range(QUAD):
                weights = [vectors.small_floats(builder.shl(one, WORDS(24 - 8 * byte)), 4, 3) for one in codes]
                for row, totals in zip(rows, parts, strict=True):
                    given = vectors.splat(vectors.load(FLOAT, vectors.offset(row, quad.index, 4 * QUAD), 4 * byte))
                    for total, weight in zip(totals, weights, strict=True):
                        self._add_product(total, weight, given)
        for totals, own in zip(sums, parts, strict=True):
            for total, part, header in zip(totals, own, headers, strict=True):
                self._add_product(total, builder.load(part), self._floats(header, 0))

    def _weights(self, step: Any, quad: int) -> Any:
        """Unpack one quad of a panel, as the dot products take it."""
        builder, codes, low_bits = self.builder, WORDS(0), 0
        for width in PLANES[self.form.bits]:
            vector, field = divmod(quad, 8 // width)
            plane = self.vectors.load(WORDS, step, self.codes_at + (low_bits + vector) * LINE)
            if width < 8:
                shift = field * width - low_bits
                moved = builder.lshr(plane, WORDS(shift)) if shift >= 0 else builder.shl(plane, WORDS(-shift))
                plane = builder.and_(moved, WORDS(((1 << width) - 1 << low_bits) * EACH_BYTE))
            codes, low_bits = builder.or_(codes, plane), low_bits + width
        if self.form.table:
            entries = np.array(self.form.table) + self.zero
            return self.dots.look_up(entries.astype(np.int8).tolist(), codes)
        return builder.xor(codes, WORDS(-128 * EACH_BYTE + 0x01010100)) if self.dots.are_signed else codes

    def _scale_and_offset(self, group: int, header: Any, step: Any) -> tuple[Any, Any]:
        builder, form = self.builder, self.form

        def small_numbers(which: int, extend: Any = builder.zext) -> Any:
            at = (group * form.group_bytes + which) * PANEL
            return extend(self.vectors.load(ir.VectorType(BYTE, PANEL), step, at), WORDS)

        scale = self._floats(header, 0)
        offset = self._floats(header, self.scale_bytes) if form.has_offsets else None
        if form.group_scales == "e4m3":
            scale = builder.fmul(scale, self.vectors.small_floats(builder.shl(small_numbers(0), WORDS(24)), 4, 3))
        elif form.group_scales:
            is_half = form.group_scales == "uint4"
            own = builder.and_(small_numbers(0), WORDS(15)) if is_half else small_numbers(0, builder.sext)
            scale = builder.fmul(scale, builder.sitofp(own, FLOATS))
        if form.has_group_offsets:
            own = small_numbers(form.group_bytes - 1)
            own = builder.lshr(own, WORDS(4)) if form.group_scales == "uint4" else own
            offset = builder.fmul(offset, builder.sitofp(own, FLOATS))
        return scale, offset

    def _floats(self, header: Any, offset: int) -> Any:
        if self.form.scale_type == FLOAT32:
            return self.vectors.load(FLOATS, header, offset)
        return (self.vectors.halves if self.form.scale_type == FLOAT16 else self.vectors.bfloats)(header, offset)

    def _add_product(self, total: Any, one: Any, other: Any) -> None:
        self.builder.store(self.vectors.multiply_add(one, other, self.builder.load(total)), total)

    def _prefetch(self, panels: list[Any], at: Any) -> None:
        ahead = self.builder.add(self.ahead, self.builder.lshr(self.builder.mul(at, self.pace), LONG(4)))
        size = self.step_bytes + (self.header_bytes if self.form.block == STEP else 0)
        for panel in panels:
            for line in range(0, size, LINE):
                self.vectors.prefetch(self.vectors.offset(panel, ahead), line)
