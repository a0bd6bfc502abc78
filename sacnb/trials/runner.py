"""Runs a trial's points one after the other, each in a worker, so that a stop ends them and their players at once."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from datetime import datetime, timezone
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

from google.protobuf.internal import api_implementation

from sacnb.errors import InputError, RefusedError, SacnbError
from sacnb.files import PathLike
from sacnb.link.players import MOST_ENVIRONMENTS
from sacnb.measure import summary
from sacnb.measure.load import NOTICEABLE_CORES, LoadMeter, is_crowded
from sacnb.measure.machine import describe_machine, describe_versions
from sacnb.measure.monitor import Monitor, StoppedError
from sacnb.measure.processes import Worker, WorkerError, Workers
from sacnb.optimizations.imports import run_imports
from sacnb.optimizations.own_code import own_code
from sacnb.optimizations.variants import Variant, check_names, own_optimizations, variant_name
from sacnb.text import version_of
from sacnb.training.reading import BLOCKS, Reading
from sacnb.trials import drivers
from sacnb.trials.games import BallGame, BuildGame, Game, quoted
from sacnb.trials.outcome import FLOOR, ROWS, Point, Trial, label_of
from sacnb.workloads.config import KNOWN_MLAGENTS, LOOPS, OWN_LOOPS, behavior_name, listed_names
from sacnb.workloads.description import description_of

BALL = "ball"
SHORTEST_SECONDS, LONGEST_SECONDS = 0.1, 3600
PATIENCE_SECONDS = 900  # for a start, or for the first update


def why_no_stock(has_build: bool) -> str | None:
    """Without a reason, a trial runs the real `mlagents-learn`. With one it runs the kit's loop."""
    if not has_build:
        return "stock ML-Agents needs a build"
    try:
        version = metadata.version("mlagents")
    except metadata.PackageNotFoundError:
        return "ML-Agents is not installed here"
    return None if version_of(version) == KNOWN_MLAGENTS else f"a trial needs ML-Agents 1.1, and this is {version}"


def _notes(game: Game, loops: Sequence[str]) -> list[str]:
    if isinstance(game, BallGame):
        return []
    sections = [each.section for each in game.config.sections]
    notes = []
    if reason := why_no_stock(has_build=True):
        notes.append(f"There is no stock row, since {reason}. The kit's loop ran, which trains one behaviour.")
        signals = {name for section in sections for name in section.get("reward_signals") or ()} - {"extrinsic"}
        parts = {name for section in sections for name in ("behavioral_cloning", "self_play") if section.get(name)}
        if left_out := sorted(signals | parts):
            notes.append(f"The kit's loop left out {', '.join(left_out)}, so a real run differs.")
    if any(section.get("threaded") for section in sections) and "stock" in loops:
        notes.append("Stock ran without `threaded`, since the share of a trainer's thread cannot be told.")
    if game.config.document.get("environment_parameters"):
        who = "The players" if reason else "The floor's players"
        notes.append(f"{who} did not get the config's environment_parameters.")
    if api_implementation.Type() == "python":
        notes.append("protobuf is pure Python here. That slows camera images and stock, which parse with it.")
    return notes


class _Runner:
    def __init__(self, game: Game, trial: Trial, seconds: float, variant: str, workers: Workers, folder: Path) -> None:
        self.game, self.trial, self.seconds, self.variant = game, trial, seconds, variant
        self.workers, self.folder = workers, folder
        self._worker: Worker | None = None
        self._is_checked = variant == "baseline"

    def _work(self, loop: str, count: int) -> tuple[Callable[..., None], bool]:
        """And whether it needs a worker that has done nothing else."""
        game, seconds = self.game, self.seconds
        if loop == FLOOR:
            return partial(drivers.run_floor, game, count, seconds), False
        if isinstance(game, BuildGame) and not why_no_stock(has_build=True):
            return partial(drivers.run_mlagents, game, count, seconds, loop, self.variant, self.folder), True
        return partial(drivers.run_kit, game, count, seconds, loop, self.variant, not self._is_checked), False

    def _drop_worker(self) -> None:
        if self._worker:
            self._worker.kill()
        self._worker = None

    def _keep(self, point: Point, competing_cores: float | None) -> None:
        trial = self.trial
        trial.points = [each for each in trial.points if each.label != point.label] + [point]
        if point.is_whole and (competing_cores or 0) >= NOTICEABLE_CORES:
            trial.competing_cores = max(trial.competing_cores or 0, competing_cores or 0)
            trial.disturbed |= is_crowded(competing_cores, point.trainer_cores + point.player_cores)
        self._advise()

    def _advise(self) -> None:
        game, trial = self.game, self.trial
        trial.config_lines = trial.command = ""
        if not (best := trial.best):
            return
        if best.loop != "stock":
            lines = (summary.config_lines(description_of(name), self.variant, best.loop) for name in game.trainer_types)
            trial.config_lines = "\n\n".join(lines)
        if isinstance(game, BuildGame):
            words = game.learn_words(game.config_path, best.num_envs, "--run-id", "my-run")
            trial.command = " ".join(["mlagents-learn", *map(quoted, words)])

    def _time(self, loop: str, count: int, stage: Monitor) -> None:
        work, is_alone = self._work(loop, count)
        stage.report(0, "starting")
        if is_alone:
            self._drop_worker()
        worker = self._worker = self._worker or self.workers.take(1)[0]
        replies = worker.converse(work, own_optimizations(self.variant), timeout=PATIENCE_SECONDS + self.seconds)
        load, reply = LoadMeter(), None
        while True:
            with load.watching([worker.process_id]) if isinstance(reply, Reading) else nullcontext():
                reply = next(replies, None)
            if reply is None:
                break
            if isinstance(reply, Reading):
                self._keep(Point(**vars(reply), loop=loop, num_envs=count), load.competing_cores)
                stage.report(len(reply.blocks) / BLOCKS, f"block {len(reply.blocks)} of {BLOCKS}", self.trial)
            else:
                stage.report(0, reply)
        self._is_checked |= loop != FLOOR
        if is_alone:
            self._drop_worker()

    def run(self, plan: Sequence[tuple[str, int]]) -> None:
        for index, (loop, count) in enumerate(plan):
            label, span = label_of(loop, count), (index / len(plan), (index + 1) / len(plan))
            try:
                self._time(loop, count, self.workers.monitor.part(*span, f"{label}: ", lambda trial: trial))
            except WorkerError as error:
                self._drop_worker()
                if not self.trial.points:
                    raise SacnbError(f"the players did not run: {error}") from None
                self.trial.points = [each for each in self.trial.points if each.label != label]
                self.trial.failures[label] = str(error)
                self._advise()


def counts_in(num_envs: int | str | Iterable[int]) -> list[int]:
    """Also as people type them: "1, 2, 4"."""
    if isinstance(num_envs, str):
        num_envs = [int(word) if word.isdecimal() else 0 for word in num_envs[:1000].replace(",", " ").split()]
    counts = [num_envs] if isinstance(num_envs, int) else list(num_envs)
    if not counts or not all(isinstance(count, int) and 1 <= count <= MOST_ENVIRONMENTS for count in counts):
        raise InputError(f"the numbers of environments must be from 1 to {MOST_ENVIRONMENTS}, such as 1,2,4")
    return sorted(set(counts))


def _loops(wanted: str | Iterable[str] | None, has_build: bool) -> list[str]:
    reason = why_no_stock(has_build)
    if wanted is None:
        wanted = OWN_LOOPS if reason else LOOPS
    names = [wanted] if isinstance(wanted, str) else list(wanted)
    if unknown := [name for name in names if name not in ROWS]:
        raise InputError(f"a loop is one of {', '.join(LOOPS)}, not {unknown[0]!r}")
    if reason and "stock" in names:
        raise RefusedError(f"the loop stock cannot run: {reason}")
    return [name for name in ROWS if name in (FLOOR, *names)]


def _configured_variant(game: BuildGame) -> list[str]:
    """That of a config which is made for the plugin. Its imports run, since it is trained with."""
    names = []
    for behavior in game.config.sections:
        run_imports(behavior.imports(game.config_path))
        if "optimizations" in behavior.hyperparameters:
            names.append(listed_names(behavior.hyperparameters["optimizations"], "optimizations"))
    return names[0] if names else ["fast"]


def trial(
    build: PathLike = BALL,
    config: PathLike | None = None,
    *,
    num_envs: int | str | Iterable[int] = 1,
    seconds: float = 20,
    loops: str | Iterable[str] | None = None,
    optimizations: Variant | None = None,
    behavior: str | None = None,
    no_graphics: bool = False,
    time_scale: float | None = None,
    num_areas: int | None = None,
    env_args: Sequence[str] = (),
    unity_ms: float = 4,
    agents: int = 12,
    trainer_type: str = "ppo",
    monitor: Monitor | None = None,
) -> Trial:
    """Time the floor and each loop for `seconds`, with each number of environments. Nothing is trained for keeps.

    The build "ball" needs no Unity and no config: `unity_ms`, `agents` and `trainer_type` describe it.
    After a stop or an interrupt it returns what it has, with `stopped` set.
    """
    game: Game
    arguments: dict[str, Any] = {"build": str(build)}
    if str(build) == BALL and not config:
        game = BallGame(unity_ms, agents, trainer_type)
        arguments |= vars(game)
    elif str(build) == BALL or not config:
        raise InputError("give a build together with its trainer config (--config), or the ball task without one")
    else:
        given = {"no_graphics": no_graphics or None, "time_scale": time_scale, "num_areas": num_areas}
        flags = {name: value for name, value in given.items() if value is not None}
        game = BuildGame(str(build), str(config), behavior and behavior_name(behavior), flags, list(env_args))
        arguments |= {"config": str(config), "behavior": behavior, "env_args": list(env_args), **flags}
    if not SHORTEST_SECONDS <= seconds <= LONGEST_SECONDS:
        raise InputError(f"seconds must be from {SHORTEST_SECONDS} to {LONGEST_SECONDS:,}, not {seconds:g}")
    counts, rows = counts_in(num_envs), _loops(loops, isinstance(game, BuildGame))
    configured = _configured_variant(game) if isinstance(game, BuildGame) else ["fast"]
    variant = variant_name(configured if optimizations is None else optimizations)
    check_names(variant)
    arguments |= {"num_envs": counts, "seconds": seconds, "loops": rows[1:], "optimizations": variant}
    outcome = Trial(
        f"{game}; optimizations: {variant}; {seconds:g} s for each point.",
        arguments,
        describe_machine(),
        describe_versions(),
        datetime.now(timezone.utc).isoformat(timespec="seconds"),
        notes=_notes(game, rows),
        own_code=own_code(own_optimizations(variant)),
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Workers(monitor or Monitor()) as workers:
        try:
            runner = _Runner(game, outcome, seconds, variant, workers, Path(folder))
            runner.run([(loop, count) for count in counts for loop in rows])
        except (StoppedError, KeyboardInterrupt):
            outcome.stopped = True
    return outcome
