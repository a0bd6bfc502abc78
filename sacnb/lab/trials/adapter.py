"""The adapter through which the meter drives a training loop: the kit's, the plugin's or ML-Agents' own."""

from abc import abstractmethod

from sacnb.unity.players import Messages
from sacnb.unity.steps import StepLoop

from .meter import Ledger, TimedLoop
from .outcome import FLOOR


class TrainerLoop(TimedLoop):
    """A training loop in a trial. `steps` is None for ML-Agents' own loop, which runs only as the row `stock`."""

    steps: StepLoop | None = None

    def drive(self, steps: StepLoop) -> None:
        """Take turns on this step loop. Record when each of its players works, and when the trainer waits."""
        self.steps = steps
        steps.players.observer = self.spans.append

    @abstractmethod
    def learning_turn(self) -> Messages:
        """Make one turn of the training loop, and return the players' messages in it."""

    @abstractmethod
    def ledger_for(self, name: str) -> Ledger | None:
        """Return the ledger of the trainer that learns from this team's steps, if one does."""

    def advance(self) -> int:
        if self.steps:
            self.steps.answers_first = self.row == "fast"
        is_idle = self.row == FLOOR
        messages = self.steps.idle_turn() if self.steps and is_idle else self.learning_turn()
        count = 0
        for message in messages.values():
            for name, (decisions, _) in message.items():
                count += len(decisions)
                if not is_idle and (ledger := self.ledger_for(name)):
                    ledger.steps += len(decisions)
        return count

    def horizons(self) -> list[tuple[object, str]]:
        routes = self.steps.routes.values() if self.steps else ()
        return [(route.collector, "horizon") for route in routes if route.collector]
