"""Several players, each of which works at its own pace."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from mlagents_envs.base_env import ActionTuple

from .decoder import Steps
from .player import CHECK_SECONDS, Player
from .record import TRAINER, Activity

MOST_ENVIRONMENTS = 256  # in the kit's own commands
Messages = dict[int, dict[str, Steps]]  # by player and behaviour
Answers = Mapping[int, Mapping[str, ActionTuple]]
Launched = TypeVar("Launched", bound=Player)


def close_all(players: Sequence[Player]) -> None:
    with ThreadPoolExecutor(len(players) or 1) as pool:
        list(pool.map(lambda player: player._close(), players))


def launch_all(launch: Callable[[int], Launched], count: int, give_up: Callable[[], object]) -> list[Launched]:
    """Side by side, and all or none. `give_up` must end the waits of those that are still starting."""
    with ThreadPoolExecutor(count) as pool:
        launches = [pool.submit(launch, number) for number in range(count)]
        try:
            while True:
                done, starting = wait(launches, CHECK_SECONDS, "FIRST_EXCEPTION")
                for each in done:
                    each.result()
                if not starting:
                    return [each.result() for each in launches]
        except BaseException:
            give_up()
            close_all([each.result() for each in launches if not each.exception()])
            raise


class Players:
    def __init__(self, players: Sequence[Player]) -> None:
        self.all = list(players)
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._checked_at = time.monotonic()
        self.observer: Callable[[Activity], None] | None = None
        for number, player in enumerate(players):
            self.put(number, player)

    def put(self, number: int, player: Player) -> None:
        self.all[number] = player
        player.port.bell = self._bell

    def answer(self, answers: Answers) -> None:
        for number, actions in answers.items():
            self.all[number].answer(actions)

    def _calling(self) -> list[int]:
        while not self._bell.empty():
            self._bell.get()
        if time.monotonic() > self._checked_at + CHECK_SECONDS:
            self._checked_at = time.monotonic()
            for player in self.all:
                player.require_life()
        return [number for number, each in enumerate(self.all) if each.is_working and each.port.request is not None]

    def wait(self) -> list[int]:
        """For the first to finish its step. It returns all that have."""
        start = time.perf_counter()
        while not (calling := self._calling()):
            with suppress(Empty):
                self._bell.get(timeout=CHECK_SECONDS)
        if self.observer:
            self.observer(("waiting", TRAINER, start, time.perf_counter()))
        return calling

    def listen(self, numbers: Sequence[int]) -> Messages:
        for number in numbers:
            player = self.all[number]
            player.listen()
            if self.observer:
                self.observer(("Unity", number, player.port.replied_at, player.port.called_at))
        return {number: self.all[number].steps_by_behavior for number in numbers}


def by_behavior(messages: Messages) -> dict[str, dict[int, Steps]]:
    sorted_out: dict[str, dict[int, Steps]] = {}
    for player, message in messages.items():
        for name, steps in message.items():
            sorted_out.setdefault(name, {})[player] = steps
    return sorted_out


def by_player(waiting: Iterable[int], decided: Mapping[str, Mapping[int, ActionTuple]]) -> Answers:
    """The actions are given by behaviour. A waiting player that asked for none is answered too."""
    answers: dict[int, dict[str, ActionTuple]] = {player: {} for player in waiting}
    for name, own in decided.items():
        for player, actions in own.items():
            answers[player][name] = actions
    return answers
