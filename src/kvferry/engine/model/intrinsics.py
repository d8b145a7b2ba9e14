# mypy: disallow-untyped-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""What the CPU's attention loops need and Numba cannot say, in portable LLVM IR."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

PATCH_ROWS, PATCH_COLUMNS = 4, 32
"""A patch of a matrix product: as much of it as stays in vector registers."""

_INT32 = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), PATCH_COLUMNS)


@intrinsic
def pointer(typing_context, address, dtype):
    """An integer address as a pointer to elements of a NumPy scalar type."""
    result = types.CPointer(dtype.instance_type)

    def generate(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, dtype), generate


@intrinsic
def widen_float16(typing_context, bits):
    def generate(context, builder, signature, arguments):
        return builder.fpext(builder.bitcast(arguments[0], ir.HalfType()), ir.FloatType())

    return types.float32(types.uint16), generate


@intrinsic
def multiply_patch(typing_context, c, a, b, row, column, depth):
    """`c += a[:, :depth] @ b[:depth]`, in the patch of `c` whose corner is (row, column).

    Numba's own loops would keep the sums in memory, at a fraction of the speed.
    """

    def generate(context, builder, signature, arguments):
        row, column, depth = arguments[3:]

        def element(matrix, i, j):
            kind = signature.args[matrix]
            array = context.make_array(kind)(context, builder, arguments[matrix])
            return cgutils.get_item_pointer(context, builder, kind, array, [i, j])

        def vector_at(matrix, i):
            return builder.bitcast(element(matrix, i, column), _VECTOR.as_pointer())

        def load(address):
            return builder.load(address, align=4, typ=_VECTOR)

        rows = [builder.add(row, row.type(i)) for i in range(PATCH_ROWS)]
        sums = [cgutils.alloca_once_value(builder, load(vector_at(0, i))) for i in rows]
        with cgutils.for_range(builder, depth) as loop:
            right = load(vector_at(2, loop.index))
            for i, total in zip(rows, sums, strict=True):
                left = _broadcast(builder, builder.load(element(1, i, loop.index)))
                product = builder.fmul(left, right, flags=["contract"])
                builder.store(builder.fadd(load(total), product, flags=["contract"]), total)
        for i, total in zip(rows, sums, strict=True):
            builder.store(load(total), vector_at(0, i), align=4)
        return context.get_dummy_value()

    return types.void(c, a, b, types.intp, types.intp, types.intp), generate


def _broadcast(builder, scalar):
    vector = builder.insert_element(_VECTOR(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, PATCH_COLUMNS)(None))
