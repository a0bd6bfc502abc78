"""Hand a recording to TorchScript or to torch.compile. No `torch.jit` name is touched at import."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from operator import getitem
from typing import Any

import torch
from torch import Tensor, fx, nn

from .forks import forked
from .record import aten, calls
from .simplify import fold_views

# torch.compile fuses the single operators itself, and can fail on these lists on a GPU.
FOR_EACH: dict[Any, Any] = {
    aten._foreach_add_: aten.add_,
    aten._foreach_mul_: aten.mul_,
    aten._foreach_lerp_: aten.lerp_,
}


class _Fence(nn.Module):
    """A visible side effect on a list of tensors.

    TorchScript does not see that an operator such as the fused Adam writes to the tensors in a list. It would delete
    that operator, or move a read across it.
    """

    latest: list[Tensor]
    mark: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.latest = []
        self.register_buffer("mark", torch.zeros(0, device="cpu"))

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        self.latest = tensors
        self.mark.zero_()
        return tensors


def _graphs_in(module: nn.Module) -> list[fx.GraphModule]:
    return [member for member in module.modules() if isinstance(member, fx.GraphModule)]


def _scripted(module: fx.GraphModule) -> Any:
    for member in _graphs_in(module):
        for node in member.graph.nodes:  # TorchScript picks an operator's overload itself
            node.target = getattr(node.target, "overloadpacket", node.target)
        member.recompile()
    return torch.jit.script(module)


def _traced(module: fx.GraphModule) -> Any:
    return torch.jit.trace(module, (), check_trace=False)


def _changes_a_list(node: fx.Node) -> bool:
    return hasattr(node.target, "_schema") and not node.target._schema.returns


def _takes_flags(node: fx.Node) -> bool:
    """Return whether an argument is a list of booleans, as for a convolution's backward pass."""
    return any(isinstance(argument, list) and argument and isinstance(argument[0], bool) for argument in node.args)


def _as_script(node: fx.Node) -> Any:
    """Return a scripted module that makes a node's call. It takes the node's tensors."""
    graph = fx.Graph()
    copies = {argument: graph.placeholder(argument.name) for argument in node.all_input_nodes}
    call: Any = graph.node_copy(node, copies.__getitem__)
    filler = copies[node.all_input_nodes[0]]  # a trace needs a tensor for each result
    if _changes_a_list(node):
        with graph.inserting_before(call):
            changed = graph.call_module("fence", (call.args[0],))
        call.update_arg(0, changed)
        graph.call_module("fence", (changed,))
        graph.output(filler)
    else:
        used: Any = {user.args[1] for user in node.users}
        places = range(max(used) + 1)
        graph.output(
            tuple(graph.call_function(getitem, (call, place)) if place in used else filler for place in places)
        )
    return _scripted(fx.GraphModule({"fence": _Fence()}, graph))


def _script_awkward_calls(module: fx.GraphModule, for_a_trace: bool) -> None:
    """Replace the operators that TorchScript would lose, or that its tracer cannot record, with scripted modules."""
    for member in _graphs_in(module):
        for node in calls(member):
            if _changes_a_list(node) or (for_a_trace and _takes_flags(node)):
                member.add_module(name := f"call_{node.name}", _as_script(node))
                node.args, node.kwargs = tuple(node.all_input_nodes), {}
                node.op, node.target = "call_module", name
        member.recompile()


@dataclass(frozen=True)
class ToTorchScript:
    """A `capture` strategy that traces or scripts the update, with its independent parts as futures if `forks`."""

    traces: bool
    forks: bool = False

    @property
    def name(self) -> str:
        return f"{'trace' if self.traces else 'script'}{' with forks' * self.forks}"

    def __call__(self, recording: fx.GraphModule) -> Callable:
        fold_views(recording)
        module = forked(recording) if self.forks else recording
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(deprecated|torch.jit)")  # the docs mention the deprecation
            _script_awkward_calls(module, self.traces)
            return (_traced if self.traces else _scripted)(module)


def _one_by_one(node: fx.Node, operator: Callable) -> None:
    """Replace an operator on lists of tensors with a call for each tensor."""
    arguments: Any = node.args
    with node.graph.inserting_before(node):
        for index in range(len(arguments[0])):
            own = tuple(argument[index] if isinstance(argument, list) else argument for argument in arguments)
            node.graph.call_function(operator, own, node.kwargs)
    node.graph.erase_node(node)


def _uncompiled(operator: Any) -> Callable:
    def run_eagerly(*args: Any, **kwargs: Any) -> Any:
        return operator(*args, **kwargs)

    return torch.compiler.disable(run_eagerly)


def _lean_options(recording: fx.GraphModule) -> dict[str, Any]:
    """Return the options that cut the cost of each call, where this torch has them."""
    if not hasattr(torch.compiler, "skip_all_guards_unsafe"):
        return {}
    return {
        "guard_filter_fn": torch.compiler.skip_all_guards_unsafe,  # the graph has no inputs that could change
        "size_asserts": False,
        "cpp_wrapper": all(buffer.is_cpu for buffer in recording.buffers()),  # on a GPU, cuda_graphs does this job
    }


@dataclass(frozen=True)
class ToCompiled:
    """A `capture` strategy that compiles the update with torch.compile."""

    name = "torch.compile"

    def __call__(self, recording: fx.GraphModule) -> Callable:
        for node in calls(recording):
            if "rnn" in str(node.target):  # the compiler cannot foresee the workspace of an LSTM's kernels
                node.target = _uncompiled(node.target)
            elif operator := FOR_EACH.get(getattr(node.target, "overloadpacket", None)):
                _one_by_one(node, operator)
        recording.recompile()
        return torch.compile(recording.forward, dynamic=False, options=_lean_options(recording))
