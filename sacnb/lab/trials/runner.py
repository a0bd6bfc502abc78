"""Plan a trial and run its points one after another.

A point is one timed run of one loop with one number of environments. The points run in a worker process,
so that a stop ends a point and its players at once.
"""

import itertools
import tempfile
from collections.abc import Collection, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from google.protobuf.internal import api_implementation

from sacnb.core.aliases import NamedTexts, NamedValues
from sacnb.core.errors import InputError, RefusedError, SacnbError
from sacnb.core.files import PathLike
from sacnb.core.text import counted, version_of
from sacnb.optimizations.catalogue import CATALOGUE, Optimization, register_entries
from sacnb.optimizations.variants import Variant, check_variant, inexact_parts, own_optimizations, variant_name
from sacnb.unity.keys import LOOPS, OLDEST_MLAGENTS, OWN_LOOPS, behavior_name
from sacnb.unity.players import MAX_ENVIRONMENTS
from sacnb.unity.sockets import EDITOR_PORT, caller_of

from ..defaults import AGENTS, TRIAL_ALGORITHM, TRIAL_SECONDS, UNITY_MS
from ..jobs import Monitor, StoppedError
from ..stored import installed_versions
from ..timing.advice import config_lines
from ..timing.machine import NOTICEABLE_CORES, LoadMeter, is_crowded, provenance
from ..timing.own_code import own_code
from ..timing.workers import Worker, WorkerError, Workers
from ..training.unity import PLAYER_KEYS, checked, unused_keys
from . import drivers
from .games import BallGame, BuildGame, Game, quoted
from .outcome import BLOCKS, FLOOR, ROWS, Note, Point, Trial, label_of

BALL = "ball"
SHORTEST_SECONDS = 0.1
LONGEST_SECONDS = 3600
# The keys of a config that a trial takes out, or sets itself, before `mlagents-learn` gets it.
SET_BY_A_TRIAL = (
    "init_path",
    "checkpoint_interval",
    "threaded",
    "loop",
    "env_path",
    "base_port",
    "num_envs",
    "run_id",
    "initialize_from",
    "resume",
    "force",
    "inference",
    "results_dir",
)
SPARE_CORES = 0.5  # with less idle time than this, a point was probably kept waiting
# Two Plays are of different games if Unity's steps differ by more than both of these.
OTHER_GAME_MS = 20 if api_implementation.Type() == "python" else 4  # the row `stock` also measures parsing in a pipe
OTHER_GAME_SHARE = 0.25
UNSEEN_EDITOR = "The Editor's process cannot be seen from here, so other programs' load was not measured."
PATIENCE_SECONDS = 900  # for a start, or for the first update


def why_no_stock(has_build: bool) -> str | None:
    """Return why a trial must use sacnb's training loop, or None if it can run `mlagents-learn`."""
    if not has_build:
        return "stock ML-Agents needs a build"
    if not (version := installed_versions("mlagents").get("mlagents")):
        return "ML-Agents is not installed here"
    return (
        None
        if version_of(version) >= OLDEST_MLAGENTS
        else f"a trial needs ML-Agents 1.1 or later, and this is {version}"
    )


def _notes(game: Game, loops: Sequence[str]) -> list[str]:
    """Return notes on how the trial differs from a real run of the user's config."""
    if isinstance(game, BallGame):
        return []
    sections = [behavior.section for behavior in game.config.sections]
    notes = []
    unused = unused_keys(game.config, game.config.sections, PLAYER_KEYS)
    if reason := why_no_stock(has_build=True):
        notes.append(f"There is no stock row, since {reason}. The kit's loop ran, which trains one behaviour.")
        signals = {name for section in sections for name in section.get("reward_signals") or ()} - {"extrinsic"}
        parts = {name for section in sections for name in ("behavioral_cloning", "self_play") if section.get(name)}
        if left_out := sorted(signals | parts):
            notes.append(f"The kit's loop left out {', '.join(left_out)}, so a real run differs.")
    else:
        unused = [key for key in unused if key in SET_BY_A_TRIAL]
        if game.behavior:
            notes.append("The choice of a behaviour has no effect here: mlagents-learn trains all of them.")
    if unused:
        notes.append(f"The trial does not use the config's {', '.join(unused)}.")
    if any(section.get("threaded") for section in sections) and "stock" in loops:
        notes.append(
            "Stock ran without `threaded`, because the time on a trainer's thread cannot be measured separately."
        )
    if api_implementation.Type() == "python":
        notes.append("protobuf is pure Python here. That slows the parsing of images, and ML-Agents' loop.")
    return notes


def _own_optimizations(game: Game) -> list[Optimization]:
    """Return the user-defined optimizations that the game's variants use, in catalogue order."""
    used = {entry.name for _, variant in game.trained.values() for entry in own_optimizations(variant)}
    return [entry for entry in CATALOGUE.values() if entry.name in used and isinstance(entry, Optimization)]


def _by_behavior(texts: NamedTexts, template: str) -> Collection[str]:
    """Return the one text that all behaviours share, or else each behaviour's text with its name."""
    distinct = set(texts.values())
    return distinct if len(distinct) == 1 else [template.format(*pair) for pair in texts.items()]


@dataclass
class _Runner:
    """The driver that times a trial's points in workers, and fills in the `Trial`."""

    game: Game
    trial: Trial
    seconds: float
    workers: Workers
    folder: Path
    _worker: Worker | None = None

    def _drop_worker(self) -> None:
        if self._worker:
            self._worker.kill()
        self._worker = None

    def _keep(self, point: Point, competing_cores: float) -> None:
        """Store a point's latest reading, and the CPU load."""
        trial = self.trial
        points = {kept.label: kept for kept in [*trial.points, point]}
        trial.points = sorted(points.values(), key=lambda kept: (kept.num_envs, ROWS.index(kept.loop)))
        if point.is_whole and competing_cores >= NOTICEABLE_CORES:
            trial.competing_cores = max(trial.competing_cores or 0, competing_cores)
            # A starved point gets less than it needs, so its own use says little.
            needed = max(1, point.trainer_cores + point.player_cores + SPARE_CORES)
            point.disturbed = is_crowded(competing_cores, needed)
        trial.disturbed = any(kept.disturbed for kept in trial.points)

    def _note(self, text: str) -> None:
        if text not in self.trial.notes:
            self.trial.notes.append(text)

    def _own_processes(self, worker: Worker) -> list[int]:
        """Return the processes whose load is the trial's own, or [] if the Editor's cannot be found."""
        if not self.game.is_editor:
            return [worker.process_id]
        if editor := caller_of(EDITOR_PORT):
            return [worker.process_id, editor]
        self._note(UNSEEN_EDITOR)
        return []

    def advise(self) -> None:
        """Set the trial's config lines and command from its best point."""
        game = self.game
        trial = self.trial
        if not (best := trial.best):
            return
        if best.loop != "stock":
            lines = {name: config_lines(*trained, best.loop) for name, trained in game.trained.items()}
            trial.config_lines = "\n\n".join(_by_behavior(lines, "    # for {}\n{}"))
        if isinstance(game, BuildGame):
            words = game.learn_words(game.config_path, best.num_envs, "--run-id", "my-run")
            trial.command = " ".join(["mlagents-learn", *map(quoted, words)])

    def _time(self, rows: list[str], count: int, stage: Monitor) -> None:
        """Time rows on one set of players in a worker, and store and report each reading as it arrives."""
        game = self.game
        work = partial(drivers.run_kit, game, count, self.seconds, rows)
        stage.report(0, "starting")
        if isinstance(game, BuildGame) and rows != [FLOOR] and not why_no_stock(has_build=True):
            work = partial(drivers.run_mlagents, game, count, self.seconds, rows, self.folder)
            self._drop_worker()  # mlagents-learn runs only once in a process
        worker = self._worker = self._worker or self.workers.take(1)[0]
        worker.ask(partial(register_entries, _own_optimizations(game)), PATIENCE_SECONDS)
        replies = worker.converse(work, PATIENCE_SECONDS + self.seconds)
        load = LoadMeter()
        own: list[int] = []
        blocks = 0
        while True:
            with load.watching(own) if own else nullcontext():  # not while the players start
                reply = next(replies, None)
            match reply:
                case None:
                    break
                case Note():
                    self._note(str(reply))
                case (row, reading):
                    if not blocks:
                        own = self._own_processes(worker)
                    blocks += 1
                    self._keep(Point(**vars(reading), loop=row, num_envs=count), load.competing_cores or 0)
                    stage.report(
                        blocks / len(rows) / BLOCKS, f"{row}, block {len(reading.blocks)} of {BLOCKS}", self.trial
                    )
                case _:
                    stage.report(blocks / len(rows) / BLOCKS, reply)
        if blocks < len(rows) * BLOCKS:  # Stop was pressed in the Editor
            raise StoppedError

    def _time_again(self, rows: list[str], count: int, stage: Monitor) -> None:
        """Time disturbed rows once more. If that does not finish, their first attempt stays, marked as disturbed."""
        trial = self.trial
        for point in trial.points:
            point.disturbed |= point.num_envs == count
        first_attempt = list(trial.points)
        if not any(point.disturbed for point in trial.points if point.num_envs != count):
            trial.competing_cores = None
        trial.notes.append(f"The rows with {counted(count, 'environment')} were disturbed, and timed again.")
        try:
            self._time(rows, count, stage.part(0, 1, "again: "))
        except BaseException:
            trial.points = first_attempt
            trial.disturbed = True
            raise

    def _reject_other_game(self) -> None:
        """Fail the Editor's row `stock` if its Play was not of the game that the other rows played."""
        stock = self.trial.point("stock", 1)
        first_play = [point.unity_ms for point in self.trial.points if point is not stock and point.unity_ms]
        if not (stock and stock.unity_ms and first_play):
            return
        nearest = min(first_play, key=lambda ms: abs(ms - (stock.unity_ms or 0)))
        if abs(stock.unity_ms - nearest) > max(OTHER_GAME_MS, OTHER_GAME_SHARE * nearest):
            self.trial.points.remove(stock)
            self.trial.failures[stock.label] = (
                f"its Play seems to be another game: a step took {stock.unity_ms:.0f} ms, and {nearest:.0f} ms before"
            )

    def _try(self, rows: list[str], count: int, stage: Monitor) -> None:
        """Time rows, and record their failure. Raise if nothing could be timed at all."""
        trial = self.trial
        try:
            self._time(rows, count, stage)
            timed = [point for point in trial.points if point.num_envs == count]
            if self.game.is_editor:
                self._reject_other_game()
            elif rows[0] == FLOOR and any(point.disturbed or trial.beats_floor(point) for point in timed):
                self._time_again(rows, count, stage)
        except WorkerError as error:
            self._drop_worker()
            if self.game.is_editor and rows == ["stock"] and not trial.point("stock", count):
                trial.notes.append(f"There is no stock row, because the second Play did not come: {error}")
                return
            if not trial.points and (self.game.is_editor or rows == [FLOOR]):
                raise SacnbError(f"the players did not run: {error}") from None
            trial.failures |= {label_of(row, count): str(error) for row in rows[1:] or rows}
            if rows[1:] and not trial.point(FLOOR, count):  # the trainer may be what failed
                self._try([FLOOR], count, stage)

    def run(self, rows: list[str], counts: list[int]) -> None:
        """Time the rows for each number of environments. All but `stock`, which comes last, share their players."""
        groups = [[row for row in rows if row != "stock"], *([["stock"]] if "stock" in rows else [])]
        plan = list(itertools.product(counts, groups))
        for index, (count, group) in enumerate(plan):
            self._try(group, count, self.workers.monitor.step(index, len(plan), f"{counted(count, 'environment')}: "))
            if self.game.is_editor and self.trial.failures:  # a second Play would have nothing to be compared with
                return


def counts_in(num_envs: int | str | Iterable[int]) -> list[int]:
    """Return the sorted, distinct environment counts from a number, an iterable or text such as "1, 2, 4"."""
    if isinstance(num_envs, str):
        counts = [int(word) if word.isdecimal() else 0 for word in num_envs[:1000].replace(",", " ").split()]
    else:
        counts = [num_envs] if isinstance(num_envs, int) else list(num_envs)
    if not counts or not all(isinstance(count, int) and 1 <= count <= MAX_ENVIRONMENTS for count in counts):
        raise InputError(
            f"the numbers of environments must be from 1 to {MAX_ENVIRONMENTS}, such as 1,2,4, not {num_envs!r:.60}"
        )
    return sorted(set(counts))


def _loops(wanted: str | Iterable[str] | None, has_build: bool) -> list[str]:
    """Return the floor and the wanted loops in table order; raise if a loop is unknown or cannot run."""
    reason = why_no_stock(has_build)
    if wanted is None:
        wanted = OWN_LOOPS if reason else LOOPS
    names = wanted.replace(",", " ").split() if isinstance(wanted, str) else list(wanted)
    if unknown := [name for name in names if name not in ROWS]:
        raise InputError(f"a loop is one of {', '.join(LOOPS)}, not {unknown[0]!r}")
    if reason and "stock" in names:
        raise RefusedError(f"the loop stock cannot run: {reason}")
    return [name for name in ROWS if name in (FLOOR, *names)]


def trial(
    build: PathLike = BALL,
    config: PathLike | None = None,
    *,
    num_envs: int | str | Iterable[int] = 1,
    seconds: float = TRIAL_SECONDS,
    loops: str | Iterable[str] | None = None,
    optimizations: Variant | None = None,
    behavior: str | None = None,
    no_graphics: bool = False,
    time_scale: float | None = None,
    num_areas: int | None = None,
    env_args: Sequence[str] = (),
    base_port: int | None = None,
    unity_ms: float = UNITY_MS,
    agents: int = AGENTS,
    trainer_type: str = TRIAL_ALGORITHM,
    monitor: Monitor | None = None,
) -> Trial:
    """Measure the steps per second of short real runs, for each loop and each number of environments.

    A trial also times the floor: the players alone, with constant actions. No trained model is kept.

    Args:
        build: A Unity build; "editor", to wait for Play; or "ball" for the ball task, which needs
            no Unity and no config.
        config: The build's trainer config.
        num_envs: The numbers of environments to try, such as 2, [1, 2, 4] or "1,2,4".
        seconds: The time to measure each point for, from 0.1 to 3,600.
        loops: Any of "stock", "in_order" and "fast". The default is all that can run; "stock" needs a build or
            the Editor, and ML-Agents.
        optimizations: The variant for every behaviour. The default is the config's, or else `fast`.
        behavior: The behaviour to train if `mlagents-learn` is unavailable. `mlagents-learn` trains all of them.
        no_graphics: Run the build without rendering.
        time_scale: Overrides the config's time scale.
        num_areas: Overrides the config's number of training areas.
        env_args: Command-line arguments for the build, in place of the config's.
        base_port: The first player's port. The default is a free one; the Editor always has 5004.
        unity_ms: The time of one step of the ball task, in milliseconds.
        agents: The number of agents per player in the ball task.
        trainer_type: The algorithm for the ball task.
        monitor: Receives progress, and can stop the trial.

    Returns:
        A `Trial`. After a stop or an interrupt it is partial, and `stopped` is set.

    Example:
        print(sacnb.trial("builds/3DBall", "config/3DBall.yaml", num_envs=[1, 2, 4]))
    """
    game: Game
    flags: NamedValues = {"no_graphics": no_graphics or None, "time_scale": time_scale, "num_areas": num_areas}
    flags = {name: value for name, value in flags.items() if value is not None}
    arguments: NamedValues = {"build": str(build)}
    if str(build) == BALL and not config:
        game = BallGame(unity_ms, agents, trainer_type)
        arguments |= {"unity_ms": unity_ms, "agents": agents, "trainer_type": trainer_type}
        unused = flags | {"behavior": behavior, "env_args": env_args}
    elif str(build) == BALL or not config:
        raise InputError(
            "give a build or editor together with its trainer config (--config), or the ball task without one"
        )
    else:
        unused = {
            "unity_ms": unity_ms != UNITY_MS,
            "agents": agents != AGENTS,
            "trainer_type": trainer_type != TRIAL_ALGORITHM,
        }
        game = BuildGame(str(build), str(config), behavior and behavior_name(behavior), flags, list(env_args))
        arguments |= {"config": str(config), "behavior": behavior, "env_args": list(env_args), **flags}
    if not SHORTEST_SECONDS <= seconds <= LONGEST_SECONDS:
        raise InputError(f"seconds must be from {SHORTEST_SECONDS} to {LONGEST_SECONDS:,}, not {seconds:g}")
    counts = counts_in(num_envs)
    if game.is_editor and (counts != [1] or base_port or no_graphics or env_args):
        raise InputError("for the Editor, leave out --num-envs, --base-port, --no-graphics and --env-args")
    if base_port is not None:
        game.base_port = arguments["base_port"] = checked({"base_port": base_port})["base_port"]
    rows = _loops(loops, isinstance(game, BuildGame))
    game.variant = None if optimizations is None else variant_name(optimizations)
    variant_by_behavior = {behavior: variant for behavior, (_, variant) in game.trained.items()}
    for variant in variant_by_behavior.values():
        check_variant(variant)
    variants = ", ".join(_by_behavior(variant_by_behavior, "{1} for {0}"))
    notes = _notes(game, rows)
    if inexact := sorted({name for variant in variant_by_behavior.values() for name in inexact_parts(variant)}):
        notes.append(
            f"{' and '.join(inexact)} changes the maths, so sacnb's rows are not verified, and may learn worse."
        )
    if given := [name for name, value in unused.items() if value]:
        notes.append(f"{' and '.join(given)} had no effect: that is for {'the ball task' if config else 'a build'}.")
    arguments |= {"num_envs": counts, "seconds": seconds, "loops": rows[1:], "optimizations": game.variant}
    outcome = Trial(
        f"{game}; optimizations: {variants}; {seconds:g} s for each point.",
        arguments,
        notes=notes,
        is_running=True,
        own_code=own_code(_own_optimizations(game)),
        **provenance(),
    )
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, Workers(monitor) as workers:
        runner = _Runner(game, outcome, seconds, workers, Path(folder))
        try:
            runner.run(rows, counts)
        except (StoppedError, KeyboardInterrupt):
            outcome.stopped = True
        except Exception:
            outcome.stopped = True  # a monitor still holds the points so far
            raise
        finally:
            outcome.is_running = False
    runner.advise()
    return outcome
