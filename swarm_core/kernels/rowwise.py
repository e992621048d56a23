"""Operations on one row, as plain loops that LLVM turns into vector code."""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from swarm_core.kernels.compiling import Array, instruction, kernel

F32 = np.float32
LOG2_E = F32(1 / math.log(2))
LN2_HIGH = F32(355 / 512)  # Few enough bits for its multiples to be exact.
LN2_LOW = F32(math.log(2) - 355 / 512)
TAYLOR = tuple(F32(1 / math.factorial(power)) for power in range(7, -1, -1))


@instruction
def _exp(_: Any, x: Any) -> Any:
    """e^x to float32's precision, for x within +-87. Unlike the C library's, it vectorizes."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        real, word = ir.FloatType(), ir.IntType(32)
        fuse = builder.module.declare_intrinsic("llvm.fmuladd", [real], ir.FunctionType(real, [real] * 3))
        value = values[0]
        for comparison, bound in (("<", real(-87.0)), (">", real(87.0))):
            value = builder.select(builder.fcmp_ordered(comparison, value, bound), bound, value)
        # e^x = 2^n e^r. The sum below is n as a float32's exponent field, and positive, so truncation rounds it.
        field = builder.fptosi(builder.call(fuse, [value, real(float(LOG2_E)), real(127.5)]), word)
        minus_n = builder.sitofp(builder.sub(word(127), field), real)
        rest = builder.call(fuse, [minus_n, real(float(LN2_HIGH)), value])
        rest = builder.call(fuse, [minus_n, real(float(LN2_LOW)), rest])
        series = real(float(TAYLOR[0]))
        for coefficient in TAYLOR[1:]:
            series = builder.call(fuse, [series, rest, real(float(coefficient))])
        return builder.fmul(series, builder.bitcast(builder.shl(field, word(23)), real))

    return types.float32(types.float32), emit


@instruction
def larger(_: Any, first: Any, second: Any) -> Any:
    """max() of two numbers, in the form that LLVM will reduce with vectors."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        real = ir.FloatType()
        maximum = builder.module.declare_intrinsic("llvm.maxnum", [real], ir.FunctionType(real, [real] * 2))
        return builder.call(maximum, values, fastmath=("nnan", "nsz"))

    return types.float32(types.float32, types.float32), emit


@kernel
def rms_norm(x: Array, weight: Array, epsilon: np.float32, out: Array) -> None:
    squares = F32(0)
    for i in range(len(weight)):
        squares += x[i] * x[i]
    scale = F32(1) / np.sqrt(squares / F32(len(weight)) + epsilon)
    for i in range(len(weight)):
        out[i] = x[i] * scale * weight[i]


@kernel
def add_bias(x: Array, bias: Array) -> None:
    """An empty bias adds nothing."""
    for i in range(len(bias)):
        x[i] += bias[i]


@kernel
def rotate(head: Array, cos: Array, sin: Array) -> None:
    """RoPE, pairing each element of the first half with its place in the second."""
    second = head[len(cos) :]
    for i in range(len(cos)):
        a, b = head[i], second[i]
        head[i] = a * cos[i] - b * sin[i]
        second[i] = b * cos[i] + a * sin[i]


@kernel
def gate_with_silu(gate: Array, up: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = gate[i] / (F32(1) + _exp(-gate[i])) * up[i]


@kernel
def softmax(scores: Array) -> None:
    largest = scores[0]
    for i in range(len(scores)):
        largest = larger(largest, scores[i])
    total = F32(0)
    for i in range(len(scores)):
        # The floor keeps the result clear of subnormal numbers, which cost a hundred cycles each.
        scores[i] = _exp(larger(scores[i] - largest, F32(-60)))
        total += scores[i]
    scale = F32(1) / total
    for i in range(len(scores)):
        scores[i] *= scale
