"""The two innermost steps of the sweep, as LLVM vector code.

Numba widens small integers to 64 bits, which makes plain loops several times slower. These use no
instruction of any one processor: LLVM picks them.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_intrinsic: Any = intrinsic  # callers leave out the first argument, which its types do not say

LANES = 32
LABEL_LANES = 16


class _Vectors:
    """Builds operations on `count` unsigned integers at a time."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any, count: int) -> None:
        self.builder, self.count = builder, count
        self.arguments = [
            context.make_array(kind)(context, builder, value).data
            if isinstance(kind, types.Array)
            else context.cast(builder, value, kind, types.intp)
            for kind, value in zip(signature.args, values, strict=True)
        ]

    def of(self, bits: int) -> Any:
        return ir.VectorType(ir.IntType(bits), self.count)

    def address(self, data: Any, index: Any, bits: int) -> Any:
        return self.builder.bitcast(self.builder.gep(data, [index]), self.of(bits).as_pointer())

    def load(self, data: Any, index: Any, bits: int) -> Any:
        return self.builder.load(self.address(data, index, bits), align=1)

    def store(self, value: Any, data: Any, index: Any) -> None:
        self.builder.store(value, self.address(data, index, value.type.element.width), align=1)

    def least(self, a: Any, b: Any) -> Any:
        return self.builder.select(self.builder.icmp_unsigned("<", a, b), a, b)

    def spread(self, value: Any, bits: int) -> Any:
        first = self.builder.insert_element(
            self.of(bits)(None), self.builder.trunc(value, ir.IntType(bits)), ir.IntType(32)(0)
        )
        return self.builder.shuffle_vector(first, first, self.of(32)(None))

    def mean(self, a: Any, b: Any) -> Any:
        bits, builder = a.type.element.width, self.builder
        wide = self.of(2 * bits)
        one = wide([1] * self.count)
        total = builder.add(builder.add(builder.zext(a, wide), builder.zext(b, wide)), one)
        return builder.trunc(builder.lshr(total, one), a.type)

    def reduce(self, operation: str, vector: Any) -> Any:
        element = vector.type.element
        name = f"llvm.vector.reduce.{operation}.v{self.count}i{element.width}"
        function = cgutils.get_or_insert_function(
            self.builder.module, ir.FunctionType(element, [vector.type]), name
        )
        return self.builder.zext(self.builder.call(function, [vector]), ir.IntType(64))


@_intrinsic
def capped_distance(_: Any, ours: Any, at: Any, theirs: Any, a: Any, b: Any, cap: Any) -> Any:
    """Σ min(|ours[at + k] − mean(theirs[a + k], theirs[b + k])|, cap) over LANES bytes."""

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        v = _Vectors(context, builder, signature, values, LANES)
        ours, at, theirs, a, b, cap = v.arguments
        x, y = v.load(ours, at, 8), v.mean(v.load(theirs, a, 8), v.load(theirs, b, 8))
        low = v.least(x, y)
        gap = builder.or_(builder.sub(x, low), builder.sub(y, low))
        return v.reduce("add", builder.zext(v.least(gap, v.spread(cap, 8)), v.of(32)))

    return types.int64(ours, at, theirs, a, b, cap), build


@_intrinsic
def path_step(
    _: Any, paths: Any, a: Any, b: Any, to: Any, costs: Any, totals: Any, at: Any, count: Any,
    step: Any, jump_a: Any, jump_b: Any,
) -> Any:  # fmt: skip
    """One pixel of a path of semi-global matching, over `count` labels, a multiple of LABEL_LANES.

    uint16 `paths` holds at `a` and `b` what two earlier pixels pass on, each between two large
    values. The mean of their cheapest ways to each label, at a penalty of `step` for the next label
    and `jump` for any, is added to uint16 `totals` from `at`. With the uint8 `costs` there, and
    less its minimum, it is stored at `to`.
    """

    def build(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        v = _Vectors(context, builder, signature, values, LABEL_LANES)
        paths, a, b, to, costs, totals, at, count, step, jump_a, jump_b = v.arguments
        zero, one, stride = (count.type(n) for n in (0, 1, LABEL_LANES))
        lowest = cgutils.alloca_once_value(builder, v.of(16)([0xFFFF] * LABEL_LANES))

        def way(start: Any, jump: Any) -> Any:
            below, above = (
                v.load(paths, move(start, one), 16) for move in (builder.sub, builder.add)
            )
            near = builder.add(v.least(below, above), v.spread(step, 16))
            return v.least(v.least(v.load(paths, start, 16), near), v.spread(jump, 16))

        with cgutils.for_range_slice(builder, zero, count, stride) as (k, _):
            message = v.mean(way(builder.add(a, k), jump_a), way(builder.add(b, k), jump_b))
            cell = builder.add(at, k)
            v.store(builder.add(v.load(totals, cell, 16), message), totals, cell)
            value = builder.add(message, builder.zext(v.load(costs, cell, 8), v.of(16)))
            v.store(value, paths, builder.add(to, k))
            builder.store(v.least(builder.load(lowest), value), lowest)
        floor = v.spread(v.reduce("umin", builder.load(lowest)), 16)
        with cgutils.for_range_slice(builder, zero, count, stride) as (k, _):
            cell = builder.add(to, k)
            v.store(builder.sub(v.load(paths, cell, 16), floor), paths, cell)

    return types.void(paths, a, b, to, costs, totals, at, count, step, jump_a, jump_b), build
