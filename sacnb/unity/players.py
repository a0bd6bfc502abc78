"""Launch and drive several Unity players, which step asynchronously."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, SimpleQueue

from mlagents_envs.base_env import ActionTuple

from .decoder import Steps
from .player import CHECK_SECONDS, Player
from .record import TRAINER, Activity

MAX_ENVIRONMENTS = 256  # the limit in sacnb's commands; `mlagents-learn` is not limited
Messages = dict[int, dict[str, Steps]]  # by player and behaviour
Answers = Mapping[int, Mapping[str, ActionTuple]]


def close_all(players: Sequence[Player]) -> None:
    with ThreadPoolExecutor(len(players) or 1) as pool:
        list(pool.map(lambda player: player._close(), players))


def launch_all(
    launch: Callable[[int], Player], count: int, give_up: Callable[[], object], meanwhile: Callable[[], object] = tuple
) -> list[Player]:
    """Launch `count` players in parallel; if one fails, close the others and raise.

    `give_up` must abort the waits of the players that are still starting. `meanwhile` runs while they start.
    """
    with ThreadPoolExecutor(count) as pool:
        launches = [pool.submit(launch, number) for number in range(count)]
        try:
            meanwhile()
            while True:
                done, starting = wait(launches, CHECK_SECONDS, "FIRST_EXCEPTION")
                for future in done:
                    future.result()
                if not starting:
                    return [future.result() for future in launches]
        except BaseException:
            give_up()
            close_all([future.result() for future in launches if not future.exception()])
            raise


class Players:
    """A group of players with one shared signal queue, so that a wait ends when any of them sends a message."""

    def __init__(self, players: Sequence[Player]) -> None:
        self.all: list[Player] = []
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._checked_at = time.monotonic()
        self.observer: Callable[[Activity], None] | None = None
        self.extend(players)

    def extend(self, players: Sequence[Player]) -> None:
        for player in players:
            self.all.append(player)
            player.port.bell = self._bell

    def put(self, number: int, player: Player) -> None:
        """Install a player at index `number`, and connect its port to the shared queue."""
        self.all[number] = player
        player.port.bell = self._bell

    def answer(self, answers: Answers) -> None:
        for number, actions in answers.items():
            self.all[number].answer(actions)

    def _calling(self) -> list[int]:
        """Return the indices of the players with an unread message; periodically raise for a lost player."""
        while not self._bell.empty():
            self._bell.get()
        if time.monotonic() > self._checked_at + CHECK_SECONDS:
            self._checked_at = time.monotonic()
            for player in self.all:
                player.require_life()
        return [index for index, player in enumerate(self.all) if player.is_working and player.port.request is not None]

    def wait(self) -> list[int]:
        """Block until a player has finished its step, and return the indices of all that have."""
        start = time.perf_counter()
        while not (calling := self._calling()):
            with suppress(Empty):
                self._bell.get(timeout=CHECK_SECONDS)
        if self.observer:
            self.observer(("waiting", TRAINER, start, time.perf_counter()))
        return calling

    def listen(self, numbers: Sequence[int]) -> Messages:
        """Read the next message of each of the given players."""
        messages = {}
        for number in numbers:
            player = self.all[number]
            messages[number] = player.listen()
            if self.observer:
                self.observer(("Unity", number, player.port.replied_at, player.port.called_at))
        return messages


def by_behavior(messages: Messages) -> dict[str, dict[int, Steps]]:
    """Regroup the steps by behaviour, then by player."""
    grouped: dict[str, dict[int, Steps]] = {}
    for player, message in messages.items():
        for name, steps in message.items():
            grouped.setdefault(name, {})[player] = steps
    return grouped


def by_player(waiting: Iterable[int], decided: Mapping[str, Mapping[int, ActionTuple]]) -> Answers:
    """Regroup the actions by player, then by behaviour. A waiting player without actions gets an empty answer."""
    return {
        player: {name: actions[player] for name, actions in decided.items() if player in actions} for player in waiting
    }
