"""Dense layers for compiled code, on a handful of rows at a time.

BLAS would cost more to call than these products take, and its rounding depends on the batch.
Here every output is summed in the same order, so a root's search never depends on its neighbours.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from deadreckon.search.tree import compiled, f32, inlined

ROWS, LANES = 4, 16  # One tile of the output, which fills eight AVX2 registers.

# For loops that become SIMD only if their sums may be reordered. Their inputs must be finite.
# They must be inlined. Otherwise the process that compiles calls one copy and the cache holds
# another, optimised again and summing in another order, and a resumed run would differ.
simd = inlined(fastmath=True)


@compiled(cache=True)
def pack(weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """A layer [out, in] as panels [out / LANES, 1 + in, LANES], each with its biases first."""
    outputs, inputs = weight.shape
    panels = np.zeros((-(-outputs // LANES), 1 + inputs, LANES), np.float32)
    for o in range(outputs):
        panel = panels[o // LANES]
        panel[0, o % LANES] = bias[o]
        for i in range(inputs):
            panel[1 + i, o % LANES] = weight[o, i]
    return panels


def _tile(rows: int, count: int) -> Callable[..., None]:
    """A function that applies `count` panels to `rows` rows, with the sums held in registers.

    It is written in LLVM's own terms, because no loop that numba vectorises stays in registers.
    """

    def generate(
        context: BaseContext,
        builder: ir.IRBuilder,
        signature: Signature,
        arguments: Sequence[ir.Value],
    ) -> None:
        x, panels, out = (
            context.make_array(kind)(context, builder, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        )
        single, vector = ir.FloatType(), ir.VectorType(ir.FloatType(), LANES)
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        kind = ir.FunctionType(vector, [vector] * 3)
        fma = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")

        def at(array: cgutils.Structure, of: ir.Type, *indices: int | ir.Value) -> ir.Value:
            pointer = array.data
            for axis, index in enumerate(indices):
                index = cgutils.intp_t(index) if isinstance(index, int) else index
                offset = builder.mul(index, builder.extract_value(array.strides, axis))
                pointer = cgutils.pointer_add(builder, pointer, offset, of.as_pointer())
            return pointer

        def line(panel: int, index: int | ir.Value) -> ir.Value:
            return builder.load(at(panels, vector, panel, index), align=4, typ=vector)

        cells = itertools.product(range(rows), range(count))
        sums = {(r, p): cgutils.alloca_once_value(builder, line(p, 0)) for r, p in cells}
        one = cgutils.intp_t(1)
        with cgutils.for_range(builder, builder.extract_value(panels.shape, 1), start=one) as loop:
            for (r, p), total in sums.items():
                value = builder.load(builder.gep(at(x, single, r), [builder.sub(loop.index, one)]))
                lane = builder.insert_element(vector(None), value, ir.IntType(32)(0))
                spread = builder.shuffle_vector(lane, lane, first_lane)
                terms = spread, line(p, loop.index), builder.load(total)
                builder.store(builder.call(fma, terms), total)
        for (r, p), total in sums.items():
            builder.store(builder.load(total), at(out, vector, r, p * LANES), align=4)

    return intrinsic(lambda typing, x, panels, out: (numba.void(x, panels, out), generate))


_tall, _wide = _tile(ROWS, 1), _tile(1, ROWS)


@inlined(forceinline=False)  # A copy for each layer would take seconds more to compile.
def linear(x: np.ndarray, panels: np.ndarray, out: np.ndarray, rows: int) -> None:
    """The first `rows` of `out`, from those of `x`. Both are padded to whole tiles."""
    done = len(panels) // ROWS * ROWS if rows == 1 else 0
    for p in range(0, done, ROWS):
        _wide(x, panels[p:], out[:, p * LANES :])
    for p in range(done, len(panels)):
        for r in range(0, rows, ROWS):
            _tall(x[r:], panels[p:], out[r:, p * LANES :])


@simd
def layer_norm(x: np.ndarray, scale: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    count, mean, variance = len(scale), f32(0), f32(0)
    for i in range(count):
        mean += x[i]
    mean /= f32(count)
    for i in range(count):
        variance += (x[i] - mean) * (x[i] - mean)
    inverse = f32(1) / math.sqrt(variance / f32(count) + f32(1e-5))
    for i in range(count):
        out[i] = (x[i] - mean) * inverse * scale[i] + shift[i]


@simd
def softmax_mean(logits: np.ndarray, values: np.ndarray) -> float:
    """The mean of `values` under softmax(logits)."""
    # Floats of one sign order like their bits, and a maximum over integers becomes SIMD.
    top = np.int32(-(2**31))
    for i in range(len(values)):
        bits = f32(logits[i]).view(np.int32)
        top = max(top, np.int32(bits ^ (bits >> 31 & 0x7FFFFFFF)))
    largest = np.int32(top ^ (top >> 31 & 0x7FFFFFFF)).view(np.float32)
    total, weighted = f32(0), f32(0)
    for i in range(len(values)):
        # exp(x) = 2**n * 2**r with |r| <= 1/2, since the C library's exp takes one at a time.
        x = (logits[i] - largest) * f32(math.log2(math.e))
        x = x if x > f32(-80) else f32(-80)
        n = np.floor(x + f32(0.5))
        r = (x - n) * f32(math.log(2))
        series = f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720))
        series = f32(1) + r * (f32(1) + r * (f32(1 / 2) + r * (f32(1 / 6) + r * series)))
        weight = series * np.int32((np.int32(n) + 127) << 23).view(np.float32)
        total += weight
        weighted += weight * values[i]
    return weighted / total
