"""Small functions in LLVM's own language, compiled for this processor by the LLVM that comes with Numba."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any

from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from sacnb.interrupts import interrupts_deferred

WORD = ir.IntType(64)
ENTRY = ir.FunctionType(ir.VoidType(), [WORD.as_pointer()])  # every call on a tape: it takes its arguments' address
_numbers = count()


@cache
def processor() -> tuple[str, str, str]:
    """The system, the processor's name and its features, as Numba compiles for them."""
    return cpu_target.target_context.codegen().magic_tuple()


@cache
def _engine() -> Any:
    """Numba's own would optimize each function first, which takes long and finds nothing in these."""
    triple, name, features = processor()
    machine = binding.Target.from_triple(triple).create_target_machine(name, features, jit=True)
    return binding.create_mcjit_compiler(binding.parse_assembly(""), machine)


def new_entry(types: Sequence[ir.Type]) -> tuple[ir.IRBuilder, list[Any]]:
    """An empty function for a tape, and its arguments of these types."""
    module = ir.Module()
    module.triple = binding.get_process_triple()
    builder = ir.IRBuilder(ir.Function(module, ENTRY, f"sacnb_{next(_numbers)}").append_basic_block())
    builder.function.attributes.add("nounwind")
    packed = builder.bitcast(builder.function.args[0], ir.LiteralStructType(types).as_pointer())
    places = ([WORD(0), ir.IntType(32)(index)] for index in range(len(types)))
    return builder, [builder.load(builder.gep(packed, place)) for place in places]


@interrupts_deferred()
@global_compiler_lock
def address_of(builder: ir.IRBuilder) -> int:
    """End the function, and compile it."""
    builder.ret_void()
    _engine().add_module(binding.parse_assembly(str(builder.module)))
    _engine().finalize_object()
    return _engine().get_function_address(builder.function.name)


def entry_to(address: int, types: Sequence[ir.Type]) -> int:
    """A function that reads arguments of these types from memory, and calls the one at the address with them."""
    builder, arguments = new_entry(types)
    builder.call(builder.inttoptr(WORD(address), ir.FunctionType(ir.VoidType(), types).as_pointer()), arguments)
    return address_of(builder)


@contextmanager
def loop(builder: ir.IRBuilder, turns: Any, carried: list[Any] | None = None) -> Iterator[Any]:
    """At least one turn, whose number it yields. What a turn leaves in `carried` is there in the next, and after."""
    carried, before, body = carried or [], builder.block, builder.append_basic_block()
    builder.branch(body)
    builder.position_at_end(body)
    first = [WORD(0), *carried]
    current = [builder.phi(value.type) for value in first]
    turn = current[0]
    carried[:] = current[1:]
    yield turn
    following = [builder.add(turn, WORD(1)), *carried]
    for value, at_first, later in zip(current, first, following, strict=True):
        value.add_incoming(at_first, before)
        value.add_incoming(later, builder.block)
    after = builder.append_basic_block()
    builder.cbranch(builder.icmp_signed("<", following[0], turns), body, after)
    builder.position_at_end(after)
