"""Run one point of a trial in a worker: the floor, sacnb's training loop, or `mlagents-learn`.

The floor steps the players with constant actions and no trainer.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml

from sacnb.core import NamedValues, RewardSignal, counted, trained_by
from sacnb.core.recorder import Trajectory
from sacnb.train.keys import PLUGIN_KEYS
from sacnb.train.player import Player
from sacnb.train.players import Players, close_all, launch_all
from sacnb.train.sockets import LOOPBACK, free_port

from ..jobs import Monitor
from ..readers.config import Behavior
from ..timing.worker_main import tell
from ..training.loop import Training, TrainingLoop, messages_of, ready_learner
from .games import BuildGame, Game
from .meter import Ledger, TimedLoop, measure

MAX_BUFFERED_STEPS = 16_384
MIN_BATCHES = 8
ENDLESS = 10**12


def quick_buffer(settings: NamedValues, is_on_policy: bool) -> dict[str, int]:
    """Return buffer settings that bring the first update sooner without changing the work per step."""
    if not is_on_policy:
        return {"buffer_init_steps": 0}
    return {"buffer_size": min(settings["buffer_size"], max(MAX_BUFFERED_STEPS, MIN_BATCHES * settings["batch_size"]))}


@contextmanager
def _playing(game: Game, count: int) -> Iterator[Sequence[Player]]:
    """Launch and reset `count` players, and close them afterwards."""
    tell(f"starting {counted(count, 'player')}")
    players = launch_all(partial(game.player, free_port(count)), count, lambda: None)
    try:
        for player in players:
            player.reset()
        yield players
    finally:
        close_all(players)


class _Floor(TimedLoop):
    """A loop that steps the players with constant actions and learns nothing."""

    def __init__(self, players: Sequence[Player]) -> None:
        super().__init__()
        self.players = Players(players)
        self.messages = messages_of(players)
        self.watch(self.players)

    def advance(self) -> int:
        self.players.answer({number: {} for number in self.messages})
        self.messages = self.players.listen(self.players.wait())
        return sum(len(decisions) for message in self.messages.values() for decisions, _ in message.values())


def run_floor(game: Game, count: int, seconds: float) -> None:
    """Time `count` players with no trainer."""
    with _playing(game, count) as players:
        measure(_Floor(players), seconds, tell)


class _Kit(TimedLoop):
    """An adapter that lets the meter time sacnb's `TrainingLoop`."""

    def __init__(self, loop: TrainingLoop) -> None:
        super().__init__()
        self.loop = loop
        self.monitor = Monitor()
        self.ledger = loop.observer = Ledger(self._learn_from)
        self.ledgers.append(self.ledger)
        self.watch(loop.players)

    def _learn_from(self, trajectory: Trajectory) -> None:
        self.loop.record([trajectory])
        self.loop.learn(self.monitor)

    def advance(self) -> int:
        self.loop.advance(self.monitor)
        steps = 0
        for message in self.loop.messages.values():
            for name, (decisions, _) in message.items():
                steps += len(decisions)
                if name in self.loop.teams:
                    self.ledger.steps += len(decisions)
        return steps

    def horizons(self) -> list[tuple[object, str]]:
        return [(team.collector, "horizon") for team in self.loop.teams.values()]


def run_kit(game: Game, count: int, seconds: float, loop: str) -> None:
    """Time sacnb's training loop on `count` players, with only the extrinsic reward and an early first update."""
    with _playing(game, count) as players:
        workload, variant = game.workload(players[0])
        extrinsic = [signal for signal in workload.reward_signals if signal.name == "extrinsic"]
        quick = quick_buffer(workload.settings(), workload.algorithm.is_on_policy)
        workload = workload.resized(reward_signals=extrinsic or [RewardSignal("extrinsic")], **quick)
        tell(f"checking {variant}")
        learner = ready_learner(workload, variant, 0, workload.max_steps)
        measure(_Kit(TrainingLoop(players, workload.name, learner, Training(variant, 0), loop)), seconds, tell)


def _section(game: BuildGame, behavior: Behavior, loop: str) -> NamedValues:
    """Return a behaviour's config section for a trial: endless, unthreaded, and with the trainer for `loop`."""
    section = behavior.section | {
        "max_steps": ENDLESS,
        "checkpoint_interval": ENDLESS,
        "threaded": False,
        "init_path": None,
    }
    hyperparameters = {name: value for name, value in behavior.hyperparameters.items() if name not in PLUGIN_KEYS}
    algorithm = trained_by(behavior.trainer_type)
    if algorithm or behavior.trainer_type == "poca":
        hyperparameters |= quick_buffer(behavior.all_settings(), not algorithm or algorithm.is_on_policy)
    if algorithm:
        section["trainer_type"] = algorithm.name if loop == "stock" else algorithm.plugin_trainer
    if algorithm and loop != "stock":
        imports = [str(file) for file in behavior.imports(game.config_path)]
        hyperparameters |= {"loop": loop, "optimizations": game.variant_of(behavior), "imports": imports}
        hyperparameters["host"] = behavior.hyperparameters.get("host", LOOPBACK)
    return section | {"hyperparameters": hyperparameters}


def trial_config(game: BuildGame, loop: str) -> NamedValues:
    """Return the user's config adapted for a trial, without its checkpoint settings."""
    config = game.config
    document = dict(config.document)
    document.pop("checkpoint_settings", None)
    document["behaviors"] = {name: _section(game, behavior, loop) for name, behavior in config.behaviors.items()}
    if config.default:
        document["default_settings"] = _section(game, config.default, loop)
    return document


def run_mlagents(game: BuildGame, count: int, seconds: float, loop: str, folder: Path) -> None:
    """Time `mlagents-learn` on `count` players. Its config and results go to `folder`."""
    tell("starting mlagents-learn")
    from .mlagents_run import learn_timed

    config = folder / "trial.yaml"
    config.write_text(yaml.safe_dump(trial_config(game, loop), sort_keys=False), encoding="ascii")
    flags = "--results-dir", str(folder), "--run-id", f"{loop}-{count}", "--base-port", str(free_port(count))
    learn_timed(game.learn_words(config, count, *flags), loop, seconds)
