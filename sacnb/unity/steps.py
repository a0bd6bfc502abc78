"""The order of one step, which the kit's loop and the plugin's share.

A turn of either loop is: `answer_waiting`, wait for the players, `take` their messages, and learn. Under `fast`, `take`
answers at once, so the learning overlaps Unity's next step. Under `in_order`, the answer waits for the next turn.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from .collector import Actions, Collector
from .decoder import Steps
from .players import Messages, by_behavior, by_player


class Route(Protocol):
    """The way from one behaviour's steps to its trainer."""

    @property
    def collector(self) -> Collector | None:
        """What cuts its steps into trajectories, if sacnb does."""

    def receive(self, by_player: Mapping[int, Steps]) -> None: ...

    def decide(self) -> Actions:
        """Return the actions for the agents that were received."""

    def finish(self) -> None:
        """Hand over the trajectories that the received steps complete."""

    def begin(self) -> None:
        """Record the decision as the start of the agents' next steps."""


class StepLoop:
    """The players, and the messages of theirs that still wait for an answer.

    `route_for` gives a behaviour's route. A behaviour without one gets all-zero actions.
    """

    def __init__(self, players: Any, route_for: Callable[[str], Route | None], answers_first: bool) -> None:
        self.players = players
        self.answers_first = answers_first
        self.routes: dict[str, Route] = {}  # of every behaviour so far
        self._route_for = route_for
        self.drop_waiting()

    def drop_waiting(self) -> None:
        """Forget the messages that wait for an answer, as before a reset."""
        self._waiting_players: list[int] = []
        self._waiting_routes: dict[str, Route] = {}

    def _answer(self) -> None:
        decided = {name: route.decide() for name, route in self._waiting_routes.items()}
        self.players.answer(by_player(self._waiting_players, decided))
        self._waiting_players = []

    def _begin(self) -> None:
        for route in self._waiting_routes.values():
            route.begin()

    def take(self, messages: Messages) -> None:
        """Hand the players' steps to their routes."""
        self._waiting_players = list(messages)
        self._waiting_routes = {}
        for name, steps in by_behavior(messages).items():
            if route := self._route_for(name):
                route.receive(steps)
                self.routes[name] = self._waiting_routes[name] = route
        if self.answers_first:
            self._answer()
        for route in self._waiting_routes.values():
            route.finish()
        if self.answers_first:
            self._begin()

    def answer_waiting(self) -> None:
        """Answer the players that `take` has left waiting."""
        if self._waiting_players:
            self._answer()
            self._begin()

    def next_messages(self) -> Messages:
        self.answer_waiting()
        return self.players.listen(self.players.wait())

    def idle_turn(self) -> Messages:
        """Answer the next messages with all-zero actions, past the routes, and return them."""
        messages = self.next_messages()
        self.players.answer({number: {} for number in messages})
        return messages
