"""Records an update's tapes, and plays them in lanes."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from sacnb.core.batch import equal_slices
from sacnb.core.clock import PhaseClock
from sacnb.core.plan import Plan
from sacnb.core.threads import run_on_threads
from sacnb.engines.native.blas import blas_threads
from sacnb.engines.native.flat import Flat
from sacnb.engines.native.lane import Array, Lane, Source, staging
from sacnb.engines.native.tape import Tape, aligned_zeros

_AS_THEY_ARE = nullcontext()


def product_threads(plan: Plan) -> AbstractContextManager[None]:
    """To be held while tapes play."""
    return _AS_THEY_ARE if plan.tiles else blas_threads(plan.threads)


class Update:
    """On a batch with as many rows as `noise`. That and `rates` are read whenever the tapes play."""

    def __init__(
        self,
        flat: Flat,
        differentiate: Callable[[Lane], Array],
        noise: Array,
        rates: Array,
        plan: Plan,
        clock: PhaseClock,
    ) -> None:
        self.flat, self.noise, self.rates, self.clock = flat, noise, rates, clock
        rows, length = len(noise), flat.workload.steps_per_sequence
        shares = [slice(length * each.start, length * each.stop) for each in equal_slices(rows // length, plan.lanes)]
        self.gradients = aligned_zeros(len(shares), len(flat.weights))
        self.lanes = [
            Lane(flat, share, noise, rates, own, plan.tiles, length)
            for share, own in zip(shares, self.gradients, strict=True)
        ]
        self.losses = [differentiate(lane) for lane in self.lanes]
        self.steps = [flat.steps_of(lane, self.gradients, rates) for lane in range(len(shares))]
        self.staged = staging(self.lanes, rows)
        self.on_staged = self.reading(self.staged)

    def reading(self, sources: Mapping[str, Source]) -> list[Tape]:
        return [lane.reading(sources) for lane in self.lanes]

    def _play(self, phase: str, tape: Tape) -> None:
        with self.clock(phase):
            tape.play()

    def _play_all(self, phase: str, tapes: Sequence[Tape]) -> None:
        if len(tapes) == 1:
            self._play(phase, tapes[0])
        else:
            run_on_threads([partial(self._play, phase, tape) for tape in tapes])

    def __call__(self, passes: Sequence[Tape]) -> list[float]:
        """It returns the losses of the whole batch."""
        self._play_all("fused passes", passes)
        self.flat.steps += 1
        self._play_all("fused steps", self.steps)
        return sum(self.losses[1:], self.losses[0]).tolist()
