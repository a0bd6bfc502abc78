"""Record every operator that a function runs, as an FX graph without inputs.

The graph reads and writes the very tensors that the function did, so it follows any later change of their values.
`make_fx` records the same operators, but takes seconds, and does not say which of them share memory.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ..errors import RefusedError

aten = torch.ops.aten
Memory = StorageWeakRef  # it identifies a tensor's storage, and does not keep that alive

MULTIPLY_ADDS_PER_VALUE = 8  # that a core makes in the time in which it moves one value
# These read only the shape of their argument, or nothing of it.
_FILLS = (
    aten.ones_like, aten.zeros_like, aten.empty_like, aten.full_like, aten.new_ones, aten.new_zeros, aten.new_empty,
    aten.new_empty_strided, aten.new_full, aten.lift_fresh,
)  # fmt: skip


@dataclass
class Effects:
    """The memory that one node uses. It is the node's `meta["effects"]`."""

    reads: set[Memory] = field(default_factory=set)
    writes: set[Memory] = field(default_factory=set)  # in place
    creates: set[Memory] = field(default_factory=set)
    size: int = 0  # a rough measure of its work
    networks: set[str] = field(default_factory=set)  # whose weights are among the reads
    stepped: set[str] = field(default_factory=set)  # whose weights are among the writes
    is_view: bool = False
    is_random: bool = False
    is_constant: bool = False  # for an attribute: nothing else refers to its tensor


def effects(node: fx.Node) -> Effects:
    return node.meta["effects"]


def memory_of(tensor: Tensor) -> Memory:
    return StorageWeakRef(tensor.untyped_storage())


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for member in value:
            yield from _tensors_in(member)


def _place(tensor: Tensor) -> tuple:
    """Return what identifies a tensor's values. Autograd passes one tensor around as many objects."""
    return memory_of(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _written(operator: Any, args: tuple, kwargs: dict) -> list[Tensor]:
    """Return the arguments that an operator changes in place."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    changed = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
    return list(_tensors_in([given.get(name) for name in changed]))


def _depends_on_values(operator: Any, args: tuple) -> bool:
    """Return whether an operator gives Python a value, or a shape, that the next call might not repeat."""
    if operator is aten.index.Tensor:  # only a mask gives a shape that varies
        return any(index.dtype in (torch.bool, torch.uint8) for index in _tensors_in(args[1]))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))


def _work(operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    """Return the number of values that an operator reads and writes, and a matrix product's arithmetic in that unit."""
    moved = sum(tensor.numel() for tensor in inputs + outputs)
    if operator.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
        return moved + outputs[0].numel() * inputs[-1].shape[-2] // MULTIPLY_ADDS_PER_VALUE
    return moved


def add_attribute(module: fx.GraphModule, tensor: Tensor, is_constant: bool = False) -> fx.Node:
    """Add a node that gets a tensor from outside the graph. The tensor becomes a buffer of the module."""
    name = next(name for number in count(len(module._buffers)) if not hasattr(module, name := f"tensor_{number}"))
    module.register_buffer(name, tensor.detach())
    node = module.graph.create_node("get_attr", name)
    node.meta["effects"] = Effects(is_constant=is_constant)
    return node


def calls(module: fx.GraphModule) -> list[fx.Node]:
    return [node for node in module.graph.nodes if node.op == "call_function"]


class _Recorder(TorchDispatchMode):
    """The mode that sees each operator below autograd, and so the backward passes too."""

    def __init__(self) -> None:
        super().__init__()
        self.module = fx.GraphModule(nn.Module(), fx.Graph())
        self.nodes: dict[tuple, fx.Node] = {}  # by place
        self.creators: dict[Memory, fx.Node] = {}

    def _call(self, target: Any, args: tuple, kwargs: dict, found: Effects) -> fx.Node:
        node = self.module.graph.call_function(target, args, kwargs)
        node.meta["effects"] = found
        return node

    def node_of(self, value: Any) -> Any:
        """Return the node that gives a tensor. Any other argument stands for itself."""
        if isinstance(value, list | tuple):
            return list(map(self.node_of, value))
        if not isinstance(value, Tensor):
            return value
        if (place := _place(value)) not in self.nodes:
            if creator := self.creators.get(memory_of(value)):  # its shape was changed in place
                layout = creator, list(value.shape), list(value.stride()), value.storage_offset()
                self.nodes[place] = self._call(aten.as_strided.default, layout, {}, Effects(is_view=True))
            else:
                self.nodes[place] = add_attribute(self.module, value)
        return self.nodes[place]

    def _keep(self, result: Any, node: fx.Node) -> None:
        """Note that `node` gives the result, or each of its members. The first node for a place stays."""
        if isinstance(result, Tensor):
            self.nodes.setdefault(_place(result), node)
            if memory_of(result) in effects(node).creates:
                self.creators.setdefault(memory_of(result), node)
        elif isinstance(result, list | tuple):
            for index, member in enumerate(result):
                created = effects(node).creates & set(map(memory_of, _tensors_in(member)))
                self._keep(member, self._call(getitem, (node, index), {}, Effects(creates=created, is_view=True)))

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if _depends_on_values(operator, args):
            raise RefusedError(
                f"a graph cannot follow Python code that depends on a tensor's values, as .item() does ({operator})"
            )
        inputs = list(_tensors_in([args, list(kwargs.values())]))
        node_args = tuple(self.node_of(args))
        node_kwargs = {name: self.node_of(value) for name, value in kwargs.items()}
        result = operator(*args, **kwargs)
        if operator.namespace == "profiler" or torch.Tag.inplace_view in operator.tags:
            return result
        outputs = list(_tensors_in(result))
        reads = set(map(memory_of, inputs))
        found = Effects(
            reads,
            writes=set(map(memory_of, _written(operator, args, kwargs))),
            creates=set(map(memory_of, outputs)) - reads,
            size=_work(operator, inputs, outputs),
            is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        )
        if operator.overloadpacket in _FILLS or not (inputs or found.is_random):
            constant = add_attribute(self.module, result.clone(), is_constant=True)
            self.nodes.pop(_place(result), None)
            self._keep(result, self._call(aten.clone.default, (constant,), {}, Effects(creates={memory_of(result)})))
        elif found.writes or found.creates:
            self._keep(result, self._call(operator, node_args, node_kwargs, found))
        else:
            self._keep(result, self._call(operator, node_args, node_kwargs, Effects(is_view=True)))
        return result


def record(function: Callable[[], Tensor], network_of: Mapping[Tensor, str]) -> fx.GraphModule:
    """Call `function` once, and return the operators that it ran on the calling thread.

    `network_of` names the network of each weight. Call `recompile` on the result before you run it.
    """
    with _Recorder() as recorder:
        result = function()
    recorder.module.graph.output(recorder.node_of(result))
    owners = {memory_of(weight): name for weight, name in network_of.items()}
    for found in map(effects, calls(recorder.module)):
        found.networks = {owners[memory] for memory in found.reads if memory in owners}
        found.stepped = {owners[memory] for memory in found.writes if memory in owners}
    return recorder.module
