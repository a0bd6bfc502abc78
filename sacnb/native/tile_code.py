"""LLVM code generation for tiled matrix products, copies, transposes and pooling.

Every argument of a generated entry is an address, a count or a stride in bytes.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any

from llvmlite.ir import FloatType, FunctionType, IntType, IRBuilder, VectorType, VoidType

from .compiler import LINE_FLOATS, WORD, address_of, loop, new_entry, processor

FLOAT = FloatType()
INT = IntType(32)
FLOAT_BYTES = 4
TILE_ROWS = 6  # rows of four vectors use 24 of 32 registers; rows of two use 12 of 16
ROWS_AHEAD = 12  # a copy's prefetch distance; the hardware does not prefetch across so wide a stride
FLOATS_AHEAD = 2048  # the same for a convolution, whose windows move through a batch of images in order
FUSED = ["contract"]


@cache
def vector_floats() -> int:
    """Return how many float32 values fit in one of this processor's vector registers."""
    features = processor()[2].split(",")
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


def tile_columns() -> int:
    """Return the width of a tile: two vectors on a processor with 16 vector registers, else four."""
    has_16_registers = processor()[0].startswith("x86") and vector_floats() < 16
    return vector_floats() * (2 if has_16_registers else 4)


def _at(builder: IRBuilder, address: Any, index: Any, step: Any = FLOAT_BYTES) -> Any:
    """Emit `address + index * step`."""
    index, step = (WORD(value) if isinstance(value, int) else value for value in (index, step))
    return builder.add(address, builder.mul(index, step))


def _load(builder: IRBuilder, address: Any, floats: int) -> Any:
    return builder.load(builder.inttoptr(address, VectorType(FLOAT, floats).as_pointer()), align=4)


def _word(builder: IRBuilder, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, WORD.as_pointer()))


def _store(builder: IRBuilder, values: Any, address: Any) -> None:
    builder.store(values, builder.inttoptr(address, values.type.as_pointer()), align=4)


def _prefetch(builder: IRBuilder, address: Any) -> None:
    """Emit a prefetch. Any address is safe: the processor ignores one that it cannot read."""
    pointer = builder.inttoptr(address, IntType(8).as_pointer())
    kind = FunctionType(VoidType(), [pointer.type, INT, INT, INT])
    prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
    builder.call(prefetch, [pointer, INT(0), INT(3), INT(1)])  # to read, into every cache, data


def _picked(builder: IRBuilder, first: Any, second: Any, places: list[int]) -> Any:
    """Emit a shuffle that picks the elements at `places` from two concatenated vectors."""
    return builder.shuffle_vector(first, second, VectorType(INT, len(places))(places))


def broadcast(builder: IRBuilder, values: Any, floats: int) -> Any:
    """Emit a vector that has the first of `values` in each of its `floats` places."""
    return _picked(builder, values, values, [0] * floats)


def _split(floats: int) -> Iterator[tuple[int, int, int]]:
    """Split `floats` values into vectors; yield each vector's first index, its count of values, and its length.

    The lengths are powers of two, because LLVM would compute any other vector one element at a time.
    """
    for first in range(0, floats, vector_floats()):
        count = min(vector_floats(), floats - first)
        yield first, count, max(4, 1 << (count - 1).bit_length())


def _load_vectors(builder: IRBuilder, address: Any, floats: int) -> list[Any]:
    """Emit loads of `floats` values as vectors, padding the last vector with zeros."""
    vectors = []
    for first, count, length in _split(floats):
        values = _load(builder, _at(builder, address, first), count)
        vectors.append(_picked(builder, values, values.type(None), [min(place, count) for place in range(length)]))
    return vectors


def _store_vectors(builder: IRBuilder, vectors: list[Any], address: Any, floats: int) -> None:
    """Emit stores of the first `floats` values of the vectors."""
    for (first, count, _), values in zip(_split(floats), vectors, strict=True):
        _store(builder, _picked(builder, values, values, list(range(count))), _at(builder, address, first))


@cache
def product(rows: int, columns: int, indirect: bool) -> int:
    """Compile an entry for `result = start + left @ right`, and return its address.

    The entry computes `down` by `across` tiles of `rows` by `columns` values, and sums each tile in registers.
    If `indirect`, `left` is a table of the rows' addresses, and `left_step` a table of the columns' offsets.
    """
    builder, arguments = new_entry([WORD] * 12)
    down, across, depth, left_step, left, left_row, right, right_row, start, start_row, result, result_row = arguments
    with loop(builder, across) as panel, loop(builder, down) as block:
        top = builder.mul(block, WORD(rows))
        corner = _at(builder, left, top, left_row)
        tabled = [_word(builder, _at(builder, corner, row, left_row)) for row in range(rows * indirect)]
        corners = [left_step if indirect else corner, _at(builder, right, panel, FLOAT_BYTES * columns)]
        zeros = [VectorType(FLOAT, length)(None) for *_, length in _split(columns)]
        with loop(builder, depth, carried := [*corners, *zeros * rows]):
            column, line, *sums = carried
            if indirect:
                places = [builder.add(address, _word(builder, column)) for address in tabled]
                _prefetch(builder, _at(builder, places[0], FLOATS_AHEAD))
            else:
                places = [_at(builder, column, row, left_row) for row in range(rows)]
            vectors = _load_vectors(builder, line, columns)
            earlier = iter(sums)
            sums = []
            for place in places:
                factor = _load(builder, place, 1)
                for values in vectors:
                    factors = broadcast(builder, factor, values.type.count)
                    sums.append(builder.fadd(next(earlier), builder.fmul(factors, values, flags=FUSED), flags=FUSED))
            carried[:] = builder.add(column, WORD(8) if indirect else left_step), builder.add(line, right_row), *sums
        source = _at(builder, _at(builder, start, top, start_row), panel, FLOAT_BYTES * columns)
        target = _at(builder, _at(builder, result, top, result_row), panel, FLOAT_BYTES * columns)
        remaining = iter(sums)
        for row in range(rows):
            start_vectors = _load_vectors(builder, _at(builder, source, row, start_row), columns)
            totals = [builder.fadd(values, next(remaining)) for values in start_vectors]
            _store_vectors(builder, totals, _at(builder, target, row, result_row), columns)
    return address_of(builder)


@cache
def copy(columns: int) -> int:
    """Compile an entry that copies rows of `columns` floats, and return its address."""
    builder, (rows, source, source_row, target, target_row) = new_entry([WORD] * 5)
    with loop(builder, rows) as row:
        values = _load(builder, line := _at(builder, source, row, source_row), columns)
        for first in range(0, columns, LINE_FLOATS):
            _prefetch(builder, _at(builder, _at(builder, line, ROWS_AHEAD, source_row), first))
        _store(builder, values, _at(builder, target, row, target_row))
    return address_of(builder)


@cache
def transposition(side: int) -> int:
    """Compile an entry that transposes a matrix in squares, and return its address.

    `side` must be a power of two. The last square in each direction may overlap the one before it.
    """
    builder, (rows, columns, source, source_row, target, target_row) = new_entry([WORD] * 6)

    def squares(size: Any) -> Any:
        return builder.udiv(builder.add(size, WORD(side - 1)), WORD(side))

    def edge(square: Any, size: Any) -> Any:
        regular = builder.mul(square, WORD(side))
        last = builder.sub(size, WORD(side))
        return builder.select(builder.icmp_signed("<", regular, last), regular, last)

    with loop(builder, squares(rows)) as down, loop(builder, squares(columns)) as across:
        top = edge(down, rows)
        first = edge(across, columns)
        corner = _at(builder, _at(builder, source, top, source_row), first)
        lines = [_load(builder, _at(builder, corner, row, source_row), side) for row in range(side)]
        for row in range(side):
            _prefetch(builder, _at(builder, corner, side + row, source_row))
        for power in range(side.bit_length() - 1):
            bit = 1 << power  # rows and columns trade this bit
            upper = [side + place - bit if place & bit else place for place in range(side)]
            for row in range(side):
                if not row & bit:
                    pair = lines[row], lines[row + bit]
                    lines[row] = _picked(builder, *pair, upper)
                    lines[row + bit] = _picked(builder, *pair, [place + bit for place in upper])
        corner = _at(builder, _at(builder, target, first, target_row), top)
        for row, line in enumerate(lines):
            _store(builder, line, _at(builder, corner, row, target_row))
    return address_of(builder)


@cache
def max_pool(channels: int, taps: tuple[int, ...]) -> int:
    """Compile an entry that pools windows, and return its address. LLVM would not vectorize so few channels itself.

    The entry writes each channel's highest value, and the first of the `taps` that has it. Those count floats.
    """
    builder, (windows, corners, highest, winners) = new_entry([WORD] * 4)
    pixel = VectorType(FLOAT, channels)
    with loop(builder, windows) as window:
        corner = _word(builder, _at(builder, corners, window, 8))
        best = _load(builder, corner, channels)
        winner = pixel(None)
        for tap in taps[1:]:
            values = _load(builder, _at(builder, corner, tap), channels)
            is_higher = builder.fcmp_ordered(">", values, best)
            best = builder.select(is_higher, values, best)
            winner = builder.select(is_higher, pixel([float(tap)] * channels), winner)
        _store(builder, best, _at(builder, highest, window, FLOAT_BYTES * channels))
        _store(builder, winner, _at(builder, winners, window, FLOAT_BYTES * channels))
    return address_of(builder)
