"""How long sacnb's `fast` loop takes, given what each of its parts costs. It plays a few thousand steps through."""

import random
from typing import NamedTuple

PLAYED_MESSAGES = 4000
RARE = 1 / 100  # of the messages; a rarer burst would come too seldom in those that are played
UNITY_SCATTER = 0.1  # of a step's time; it keeps the players from marching in step


class Cost(NamedTuple):
    """Seconds for the waiting players' messages, which are served in one batch."""

    of_one: float
    of_all: float


class Burst(NamedTuple):
    """Work that only some steps bring, such as trajectories and updates."""

    times: float
    total_seconds: float


class Played(NamedTuple):
    """Seconds in the whole run."""

    loop: float
    answering: float
    collecting: float


class Loop(NamedTuple):
    messages: int
    players: int
    unity_seconds: float  # for each message
    answering: Cost  # before the reply
    collecting: Cost  # after it
    bursts: list[Burst]

    def _cost(self, cost: Cost, batch: int) -> float:
        return cost.of_one + (cost.of_all - cost.of_one) * (batch - 1) / max(1, self.players - 1)

    def _work_of(self, burst: Burst, draws: random.Random) -> float:
        """For one message."""
        chance = min(1, burst.times / self.messages)
        return burst.total_seconds / self.messages / chance if draws.random() < chance else 0.0

    def _play(self, bursts: list[Burst]) -> Played:
        draws, served = random.Random(0), 0
        now = answering = collecting = 0.0
        calls_at = [draws.random() * self.unity_seconds for _ in range(self.players)]
        while served < PLAYED_MESSAGES:
            now = max(now, min(calls_at))
            batch = [player for player, time in enumerate(calls_at) if time <= now]
            before, after = self._cost(self.answering, len(batch)), self._cost(self.collecting, len(batch))
            for player in batch:
                calls_at[player] = now + before + self.unity_seconds * (1 + UNITY_SCATTER * draws.uniform(-1, 1))
            now += before + after + sum(self._work_of(burst, draws) for burst in bursts for _ in batch)
            served += len(batch)
            answering, collecting = answering + before, collecting + after
        return Played(*(seconds * self.messages / served for seconds in (now, answering, collecting)))

    def played(self) -> Played:
        played = self._play([burst for burst in self.bursts if burst.times > RARE * self.messages])
        rare = [burst for burst in self.bursts if 0 < burst.times <= RARE * self.messages]
        stalls = sum(max(0.0, burst.total_seconds - burst.times * self.unity_seconds) for burst in rare)
        return played._replace(loop=played.loop + stalls)
