"""Split a recording into parts that run as TorchScript futures.

Two operators belong to one part if the same networks come before them, and the same networks' steps come after them.
So a network's forward pass is one part, and its backward pass with its Adam step is another. No algorithm is named.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from operator import getitem

import torch
from torch import fx

from .record import Memory, calls, effects

SMALLEST_SHARE = 0.015  # of the graph's work; a smaller part runs between the forks

Earlier = dict[fx.Node, set[fx.Node]]  # for each node, those that must run before it


@dataclass(eq=False)
class _Part:
    nodes: list[fx.Node] = field(default_factory=list)
    earlier: list["_Part"] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(effects(node).size for node in self.nodes)


def _dependencies(nodes: list[fx.Node]) -> Earlier:
    """Return what each node waits for: its arguments, the last write to its inputs, and the readers of what it writes.

    So Q1's Adam step waits for the policy's backward pass, which reads Q1's weights.
    """
    earlier: Earlier = {}
    writer: dict[Memory, fx.Node] = {}
    readers: dict[Memory, set[fx.Node]] = defaultdict(set)
    for node in nodes:
        found = effects(node)
        earlier[node] = {argument for argument in node.all_input_nodes if argument in earlier}
        earlier[node] |= {writer[memory] for memory in found.reads if memory in writer}
        for memory in found.writes:
            earlier[node] |= readers.pop(memory, set())
            writer[memory] = node
        for memory in found.reads - found.writes:
            readers[memory].add(node)
    return earlier


def _parts(nodes: list[fx.Node]) -> list[_Part]:
    """Group the nodes. Along any path the first set only grows and the second only shrinks, so no circle can form."""
    earlier = _dependencies(nodes)
    before = {node: set(effects(node).networks) for node in nodes}
    after = {node: set(effects(node).stepped) for node in nodes}
    for node in nodes:
        before[node].update(*(before[other] for other in earlier[node]))
    for node in reversed(nodes):
        for other in earlier[node]:
            after[other] |= after[node]
    parts: dict[tuple, _Part] = defaultdict(_Part)
    part_of: dict[fx.Node, _Part] = {}
    for node in nodes:
        if node.target is getitem:  # only tensors pass between the parts
            part_of[node] = part_of[node.all_input_nodes[0]]
        else:
            part_of[node] = parts[frozenset(before[node]), frozenset(after[node])]
        part_of[node].nodes.append(node)
    for part in parts.values():
        needed = {part_of[other] for node in part.nodes for other in earlier[node]}
        part.earlier = [other for other in parts.values() if other in needed and other is not part]
    return list(parts.values())


def _in_starting_order(parts: list[_Part]) -> list[_Part]:
    """Sort the parts by when they could start. Of those that start together, the longest chain goes first."""
    ordered = list(TopologicalSorter({part: part.earlier for part in parts}).static_order())
    length = {part: part.size + 1 for part in parts}
    start: dict[_Part, int] = {}
    for part in ordered:
        start[part] = max((start[other] + length[other] for other in part.earlier), default=0)
    chain = dict(length)
    for part in reversed(ordered):
        for other in part.earlier:
            chain[other] = max(chain[other], length[other] + chain[part])
    return sorted(parts, key=lambda part: (start[part], -chain[part]))


def _extracted(part: _Part) -> tuple[fx.GraphModule, list[fx.Node], list[fx.Node]]:
    """Return a part as a module, with the nodes that it takes and those that it returns."""
    own = set(part.nodes)
    inputs = list(dict.fromkeys(other for node in part.nodes for other in node.all_input_nodes if other not in own))
    outputs = [node for node in part.nodes if not own.issuperset(node.users)]
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in part.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs or inputs[:1]))  # a trace must return a tensor
    return fx.GraphModule({}, graph), inputs, outputs


def forked(recording: fx.GraphModule) -> fx.GraphModule:
    """Return the graph with each large part as a future."""
    parts = _in_starting_order(_parts(calls(recording)))
    smallest = SMALLEST_SHARE * sum(part.size for part in parts)
    graph = fx.Graph()
    copies = {node: graph.node_copy(node) for node in recording.graph.nodes if node.op == "get_attr"}
    running: dict[_Part, tuple[fx.Node, list[fx.Node]]] = {}

    def wait_for(part: _Part) -> None:
        if part in running:
            future, outputs = running.pop(part)
            results = graph.call_function(torch.jit.wait, (future,))
            copies.update({node: graph.call_function(getitem, (results, index)) for index, node in enumerate(outputs)})

    for number, part in enumerate(parts):
        for other in sorted(part.earlier, key=parts.index):
            wait_for(other)
        if part.size < smallest:
            for node in part.nodes:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        else:
            module, inputs, outputs = _extracted(part)
            recording.add_module(name := f"part_{number}", module)
            arguments = graph.get_attr(name), *(copies[node] for node in inputs)
            running[part] = graph.call_function(torch.jit.fork, arguments), outputs
    for part in parts:
        wait_for(part)
    graph.node_copy(list(recording.graph.nodes)[-1], copies.__getitem__)  # the output
    return fx.GraphModule(recording, graph)
