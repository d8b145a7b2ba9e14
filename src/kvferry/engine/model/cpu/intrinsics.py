# mypy: disallow-untyped-defs=false, disallow-untyped-calls=false
# mypy: disallow-untyped-decorators=false
"""Operations that the CPU's kernels need and Numba cannot express, in portable LLVM IR."""

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES = 16
"""The float32 values in a cache line, and in the widest vector register."""
PATCH_ROWS, PATCH_COLUMNS = 4, 2 * LANES
"""The size of a *patch*: the part of a matrix product that fits in vector registers."""
FLOAT32, BFLOAT16, FLOAT16 = range(3)

_PREFETCH_BYTES = 4096
_FLOAT, _INT16, _INT32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)


@intrinsic
def pointer(typing_context, address, dtype):
    """An integer address as a pointer to elements of a NumPy scalar type."""
    result = types.CPointer(dtype.instance_type)

    def generate(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, dtype), generate


@intrinsic
def take_next(typing_context, counter):
    """Add one to `counter[0]` atomically, and return what it was."""

    def generate(context, builder, signature, arguments):
        array = context.make_array(counter)(context, builder, arguments[0])
        return builder.atomic_rmw("add", array.data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


@intrinsic
def prefetch(typing_context, address):
    def generate(context, builder, signature, arguments):
        _prefetch(builder, arguments[0])

    return types.void(types.int64), generate


@intrinsic
def larger(typing_context, a, b):
    """`max`, in the form that LLVM can vectorise in a loop. It may ignore a NaN."""

    def generate(context, builder, signature, arguments):
        return _call(builder, "llvm.maxnum.f32", _FLOAT, *arguments, fastmath=("fast",))

    return types.float32(types.float32, types.float32), generate


@intrinsic(prefer_literal=True)
def widen(typing_context, matrix, row, column, address, dtype, count):
    """Convert `count` values of `dtype` at `address` to float32, in `matrix[row, column:]`.

    `count` must be a constant. `dtype` is `FLOAT32`, `BFLOAT16` or `FLOAT16`.
    """
    width = count.literal_value
    floats, shorts, words = (ir.VectorType(element, width) for element in (_FLOAT, _INT16, _INT32))

    def generate(context, builder, signature, arguments):
        matrix = _Matrix(context, builder, signature, arguments, 0)
        row, column, address, dtype = arguments[1:5]

        def read(kind):
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=2)

        def shifted(bits):
            return builder.shl(builder.sext(read(shorts), words), words([bits] * width))

        def from_float16():
            """By hand: without F16C, LLVM's own conversion calls a routine that Numba lacks."""
            fields = builder.and_(shifted(13), words([0x8FFFE000] * width))
            # Infinity and NaN have every bit of the exponent set, in float32 as in float16.
            exponent = words([0x0F800000] * width)
            is_finite = builder.icmp_unsigned("!=", builder.and_(fields, exponent), exponent)
            widened = builder.or_(fields, words([0x7F800000] * width))
            fields = builder.select(is_finite, fields, widened)
            return builder.fmul(builder.bitcast(fields, floats), floats([2.0**112] * width))

        conversions = {
            FLOAT32: lambda: read(floats),
            BFLOAT16: lambda: builder.bitcast(shifted(16), floats),
            FLOAT16: from_float16,
        }
        for code, convert in conversions.items():
            with builder.if_then(builder.icmp_signed("==", dtype, dtype.type(code))):
                matrix.store(row, column, convert())

    return types.void(matrix, types.intp, types.intp, types.int64, types.int64, count), generate


@intrinsic
def transpose_square(typing_context, target, source, row, column):
    """Transpose the LANES by LANES square of `source` whose corner is (row, column)."""

    def generate(context, builder, signature, arguments):
        target, source = (_Matrix(context, builder, signature, arguments, i) for i in range(2))
        row, column = arguments[2:]
        vectors = [source.load(i, column, LANES) for i in _from(builder, row, LANES)]
        half = LANES // 2
        zips = [
            ir.VectorType(_INT32, LANES)([start + i // 2 + i % 2 * LANES for i in range(LANES)])
            for start in (0, half)
        ]
        for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles make a transposition
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in zips]
        for i, vector in zip(_from(builder, column, LANES), vectors, strict=True):
            target.store(i, row, vector)

    return types.void(target, source, types.intp, types.intp), generate


@intrinsic
def multiply_patch(typing_context, c, a, b, row, column, depth):
    """`c += a[:, :depth] @ b[:depth]`, in the patch of `c` whose corner is (row, column).

    Numba's own loops would keep the sums in memory, at a fraction of the speed.
    """

    def generate(context, builder, signature, arguments):
        c, a, b = (_Matrix(context, builder, signature, arguments, i) for i in range(3))
        row, column, depth = arguments[3:]
        rows = _from(builder, row, PATCH_ROWS)
        sums = [cgutils.alloca_once_value(builder, c.load(i, column, PATCH_COLUMNS)) for i in rows]
        with cgutils.for_range(builder, depth) as loop:
            right = b.load(loop.index, column, PATCH_COLUMNS)
            for i, total in zip(rows, sums, strict=True):
                _add_product(builder, total, a.load(i, loop.index, 1), right)
        for i, total in zip(rows, sums, strict=True):
            c.store(i, column, builder.load(total))

    return types.void(c, a, b, types.intp, types.intp, types.intp), generate


@intrinsic(prefer_literal=True)
def multiply_panel(typing_context, c, a, address, depth, num_rows):
    """`c = a @ panel`, for a constant `num_rows`.

    The panel is PATCH_COLUMNS wide, in bfloat16. Each word pairs columns i and i + LANES, so that
    a shift and a mask widen a whole row of it.
    """
    floats, words = ir.VectorType(_FLOAT, LANES), ir.VectorType(_INT32, LANES)

    def generate(context, builder, signature, arguments):
        c, a = (_Matrix(context, builder, signature, arguments, i) for i in range(2))
        address, depth = arguments[2:4]
        index = depth.type
        places = [(row, half) for row in range(num_rows.literal_value) for half in range(2)]
        sums = {place: cgutils.alloca_once_value(builder, floats(None)) for place in places}
        with cgutils.for_range(builder, depth) as loop:
            line = builder.add(address, builder.mul(loop.index, index(4 * LANES)))
            _prefetch(builder, builder.add(line, index(_PREFETCH_BYTES)))
            pairs = builder.load(builder.inttoptr(line, words.as_pointer()), align=2)
            halves = (
                builder.bitcast(builder.shl(pairs, words([16] * LANES)), floats),
                builder.bitcast(builder.and_(pairs, words([0xFFFF0000] * LANES)), floats),
            )
            for (row, half), total in sums.items():
                _add_product(builder, total, a.load(index(row), loop.index, 1), halves[half])
        for (row, half), total in sums.items():
            c.store(index(row), index(half * LANES), builder.load(total))

    return types.void(c, a, types.int64, types.intp, num_rows), generate


class _Matrix:
    """Emits loads and stores of vectors in an intrinsic's 2-D float32 argument."""

    def __init__(self, context, builder, signature, arguments, index):
        self._context, self._builder, self._type = context, builder, signature.args[index]
        self._array = context.make_array(self._type)(context, builder, arguments[index])

    def load(self, row, column, width):
        return self._builder.load(self._at(row, column, ir.VectorType(_FLOAT, width)), align=4)

    def store(self, row, column, vector):
        self._builder.store(vector, self._at(row, column, vector.type), align=4)

    def _at(self, row, column, vector_type):
        element = cgutils.get_item_pointer(
            self._context, self._builder, self._type, self._array, [row, column]
        )
        return self._builder.bitcast(element, vector_type.as_pointer())


def _add_product(builder, total, scalar, vector):
    """`total += scalar * vector`, where `scalar` is a vector of one."""
    spread = builder.shuffle_vector(scalar, scalar, ir.VectorType(_INT32, vector.type.count)(None))
    product = builder.fmul(spread, vector, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def _prefetch(builder, address):
    hints = map(_INT32, (0, 2, 1))  # for reading, into the L2 cache, as data
    line = builder.inttoptr(address, cgutils.voidptr_t)
    _call(builder, "llvm.prefetch.p0", ir.VoidType(), line, *hints)


def _from(builder, start, count):
    return [builder.add(start, start.type(i)) for i in range(count)]


def _call(builder, name, result_type, *arguments, fastmath=()):
    signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments, fastmath=fastmath)
