"""Time rows of a trial in a worker, with sacnb's training loop or with `mlagents-learn`.

The row `floor` steps the players with constant actions and no trainer.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path

import yaml
from mlagents_envs.exception import UnityCommunicatorStoppedException

from sacnb.core.aliases import NamedValues
from sacnb.core.description import trained_by
from sacnb.core.recorder import Trajectory
from sacnb.core.text import counted
from sacnb.core.workload import RewardSignal
from sacnb.unity.keys import PLUGIN_KEYS
from sacnb.unity.player import Player
from sacnb.unity.players import Messages, Players, close_all, launch_all
from sacnb.unity.sockets import once_listening
from sacnb.unity.steps import StepLoop

from ..jobs import Monitor
from ..readers.config import Behavior
from ..timing.worker_main import tell
from ..training.loop import TrainingLoop, messages_of
from ..training.progress import Training
from ..training.train import ready_learner
from .adapter import TrainerLoop
from .games import PLAY_SECONDS, SECOND_PLAY_SECONDS, BuildGame, Game
from .meter import Ledger, measure
from .outcome import FLOOR

MAX_BUFFERED_STEPS = 16_384
MIN_BATCHES = 8
ENDLESS = 10**12


def quick_buffer(settings: NamedValues, is_on_policy: bool) -> dict[str, int]:
    """Return buffer settings that bring the first update sooner without changing the work per step."""
    if not is_on_policy:
        return {"buffer_init_steps": 0}
    return {"buffer_size": min(settings["buffer_size"], max(MAX_BUFFERED_STEPS, MIN_BATCHES * settings["batch_size"]))}


def _training_loop(game: Game, players: Sequence[Player]) -> TrainingLoop:
    """Return a loop that trains the game's behaviour, with only the extrinsic reward and an early first update."""
    workload, variant = game.workload(players[0])
    extrinsic = [signal for signal in workload.reward_signals if signal.name == "extrinsic"]
    quick = quick_buffer(workload.settings(), workload.algorithm.is_on_policy)
    workload = workload.resized(reward_signals=extrinsic or [RewardSignal("extrinsic")], **quick)
    tell(f"checking {variant}")
    learner = ready_learner(workload, variant, 0, workload.max_steps)
    return TrainingLoop(players, workload.name, learner, Training(variant, 0), "fast")


class _Kit(TrainerLoop):
    """The floor and the kit's `TrainingLoop`, on the same players."""

    def __init__(self, game: Game, players: Sequence[Player], rows: Sequence[str]) -> None:
        super().__init__(rows, game.is_editor)
        self.monitor = Monitor()
        if rows == [FLOOR]:
            steps = StepLoop(Players(players), lambda name: None, answers_first=True)
            steps.take(messages_of(players))
        else:
            self.loop = _training_loop(game, players)
            self.loop.observer = Ledger(self._learn_from)
            self.ledgers.append(self.loop.observer)
            steps = self.loop.steps
        self.drive(steps)

    def _learn_from(self, trajectory: Trajectory) -> None:
        self.loop.record([trajectory])
        self.loop.learn(self.monitor)

    def learning_turn(self) -> Messages:
        return self.loop.advance(self.monitor)

    def ledger_for(self, name: str) -> Ledger | None:
        return self.ledgers[0] if name in self.loop.steps.routes else None


def _asking_for_play(game: Game, rows: Sequence[str]) -> AbstractContextManager[None]:
    """Prompt the Editor's user during the block, but only once the port listens. Unity dials only once."""
    if not game.is_editor:
        return nullcontext()
    return once_listening(game.host, game.first_port(1), partial(tell, game.awaited(rows)))


def run_kit(game: Game, count: int, seconds: float, rows: Sequence[str]) -> None:
    """Launch or await `count` players, and time the rows on them."""
    tell("opening the Editor's port" if game.is_editor else f"starting {counted(count, 'player')}")
    with _asking_for_play(game, rows):
        players = launch_all(partial(game.player, game.first_port(count)), count, lambda: None)
    try:
        for player in players:
            player.reset()
        measure(_Kit(game, players, rows), seconds, tell)
    except UnityCommunicatorStoppedException:
        if not game.is_editor:  # there it means Stop
            raise
    finally:
        close_all(players)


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


def run_mlagents(game: BuildGame, count: int, seconds: float, rows: Sequence[str], folder: Path) -> None:
    """Time the rows in one `mlagents-learn` on `count` players. Its config and results go to `folder`."""
    tell("starting mlagents-learn")
    from .mlagents_run import learn_timed

    config = folder / "trial.yaml"
    config.write_text(yaml.safe_dump(trial_config(game, rows[-1]), sort_keys=False), encoding="ascii")
    # Rows that are timed again find their first attempt in the folder, and --force overwrites it.
    flags = ["--results-dir", folder, "--run-id", f"{rows[-1]}-{count}", "--force", "--max-lifetime-restarts", 0]
    if game.is_editor:
        flags += ["--timeout-wait", SECOND_PLAY_SECONDS if "stock" in rows else PLAY_SECONDS]
    else:
        flags += ["--base-port", game.first_port(count)]
    with _asking_for_play(game, rows):
        learn_timed(game.learn_words(config, count, *map(str, flags)), rows, seconds, game)
