"""What an algorithm adds to the native engine."""

from typing import NamedTuple, Protocol

from sacnb.engines.native.lane import Array, Lane


class Decision(NamedTuple):
    """Buffers in the order that `Act` returns them."""

    actions: Array
    memories: Array
    sigmas: Array
    probabilities: Array


class LossHead(Protocol):
    def decide(self, lane: Lane) -> Decision:
        """Record acting."""

    def differentiate(self, lane: Lane) -> Array:
        """Record all passes, up to the gradients of every trained weight. It returns the lane's share of the losses."""

    def statistics(self, losses: list[float]) -> list[float]:
        """After the step, from the losses of all lanes."""
