"""Passes that remove operators from a recording, and leave its effects as they are."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx

from .record import Memory, add_attribute, calls, effects


def _written(module: fx.GraphModule) -> set[Memory]:
    return {memory for node in calls(module) for memory in effects(node).writes}


def _is_pure(node: fx.Node, written: set[Memory]) -> bool:
    """Return whether a node only computes a value from its arguments, and nothing changes that value in place."""
    found = effects(node)
    return not (found.writes or found.is_random or found.creates & written)


def drop_unused(module: fx.GraphModule) -> None:
    """Remove what has no effect outside the graph, such as the gradients that ML-Agents computes and discards."""
    inside = {memory for node in calls(module) for memory in effects(node).creates}
    read_later: set[Memory] = set()
    for node in reversed(list(module.graph.nodes)[:-1]):
        writes = effects(node).writes
        if node.users or writes - inside or writes & read_later:
            read_later |= effects(node).reads
        else:
            module.graph.erase_node(node)


def drop_repeats(module: fx.GraphModule) -> None:
    """Compute a value once if the graph computes it several times, such as a Q pass without continuous actions."""
    written = _written(module)
    writes_so_far: Counter[Memory] = Counter()
    first: dict[tuple, fx.Node] = {}
    for node in calls(module):
        found = effects(node)
        writes_so_far.update(found.writes)
        if _is_pure(node, written):
            versions = sum(writes_so_far[memory] for memory in found.reads)
            earlier = first.setdefault((node.target, repr(node.args), repr(node.kwargs), versions), node)
            if earlier is not node:
                node.replace_all_uses_with(earlier)


def _fold(module: fx.GraphModule, is_fixed: Callable[[fx.Node], bool], are_constants: bool) -> None:
    """Compute each node now for which `is_fixed` holds and whose arguments are known, and keep it as an attribute."""
    attributes = [node for node in module.graph.nodes if node.op == "get_attr"]
    values: dict[fx.Node, Any] = {
        node: getattr(module, str(node.target)) for node in attributes if effects(node).is_constant or not are_constants
    }
    for node in calls(module):
        if is_fixed(node) and all(argument in values for argument in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = value = node.target(*args, **kwargs)  # type: ignore[operator]
            if isinstance(value, Tensor):
                with module.graph.inserting_before(node):
                    attribute = add_attribute(module, value, are_constants)
                values[attribute] = value
                node.replace_all_uses_with(attribute)
    drop_unused(module)


def fold_constants(module: fx.GraphModule) -> None:
    """Compute now what is the same in every update, such as the ones from which a backward pass starts."""
    written = _written(module)
    _fold(module, lambda node: _is_pure(node, written), are_constants=True)


def fold_views(module: fx.GraphModule) -> None:
    """Make the views of tensors outside the graph now, such as transposed weights. Those tensors never move."""
    _fold(module, lambda node: effects(node).is_view, are_constants=False)
    module.recompile()


def simplify(module: fx.GraphModule) -> fx.GraphModule:
    """Return the graph with only the operators and the buffers that it needs."""
    drop_unused(module)
    drop_repeats(module)
    fold_constants(module)
    return fx.GraphModule(module, module.graph)
