"""The `sacnb` command line. Each command is a function that takes the flags of `usage.py` as keywords.

Commands import their heavy modules lazily, so that `inspect` and `--help` start without torch.
"""

import json
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
import yaml
from tqdm import tqdm

import sacnb
from sacnb.core.aliases import NamedValues
from sacnb.core.errors import InputError, SacnbError, SacnbWarning, describe
from sacnb.core.files import check_writable, user_path, write_atomically
from sacnb.core.presets import preset_names
from sacnb.core.text import parse_shapes, parse_sizes, plain_table
from sacnb.core.workload import Workload

from .defaults import PRESET, TUNING_SECONDS
from .doctor import doctor
from .jobs import Monitor, Progress, StoppedError, warn
from .jupyter import open_lab
from .readers.config import read_config
from .readers.kinds import kind_of
from .readers.load import load_workload
from .readers.timers import timers_file
from .report import Reported
from .runs.run import read_run
from .saved import compare, load_saved
from .timing.method import Method
from .timing.run_figures import Diagnosis
from .usage import flag_of, parse

BAD_INPUT = 2
INTERRUPTED = 130


def _taken(flags: NamedValues, names: Iterable[str]) -> NamedValues:
    """Remove the flags that have these names, and return them."""
    return {name: flags.pop(name) for name in names if name in flags}


@contextmanager
def _progress(says_stages: bool = False) -> Iterator[Monitor]:
    """Yield a monitor that draws a progress bar. Without a terminal, `says_stages` prints a line per stage."""
    with tqdm(total=1, disable=None, leave=False, bar_format="{percentage:3.0f}% |{bar:20}| {desc}") as bar:

        def show(now: Progress) -> None:
            bar.n = min(now.fraction, 1)
            bar.set_description_str(now.message)
            if says_stages and bar.disable and now.partial is None:
                print(f"{now.fraction:4.0%} {now.message}", file=sys.stderr, flush=True)

        yield Monitor(show)


def _take_folder_as_run(flags: NamedValues) -> None:
    """Treat a path in the preset position as `--run`, as in `sacnb bench DIR`. A preset name takes precedence."""
    word = flags.get("preset")
    if not word or word.lower() in map(str.lower, preset_names()):
        return
    path = user_path(word)
    if path.is_dir() or kind_of(path) or (path.parts[1:] and not path.suffix):
        if "run" in flags:
            raise InputError(f"give one run, not both {word} and {flags['run']}")
        flags["run"] = flags.pop("preset")


def _workload(flags: NamedValues) -> Workload:
    """Load the workload that the flags describe. The default is the 3DBall preset."""
    _take_folder_as_run(flags)
    if not flags.keys() & {"preset", "config", "demo", "run", "observations"}:
        flags["preset"] = PRESET
    parsers: NamedValues = {"observations": parse_shapes, "branches": parse_sizes, "goals": parse_sizes}
    return load_workload(**flags | {name: parsers[name](flags[name]) for name in parsers.keys() & flags})


def _warn_of_unused(flags: NamedValues, workload: Workload) -> None:
    """Warn about flags that have no effect with the other arguments."""
    acts = flags.get("mode") == "act"
    if "agents" in flags and not acts:
        warn("--agents has no effect without --mode act.")
    if "updates_per_call" in flags and acts:
        warn("--updates-per-call has no effect without --mode update.")
    if "sequence_length" in flags and not workload.memory_size:
        warn("--sequence-length has no effect without an LSTM (--memory-size).")
    if "image_layout" in flags and not flags.keys() & {"demo", "run"}:
        warn("--image-layout has no effect without a recording or a run.")


def _configured_variant(config: str, workload: Workload) -> list[str]:
    """Return the config's optimizations as a one-variant list, or warn and return [] if they cannot run.

    The files under the config's `imports` are not executed.
    """
    parsed = read_config(config)
    behavior = parsed.behaviors.get(workload.name, parsed.default)
    variant = "+".join(behavior.optimizations) if behavior else "fast"
    if reason := sacnb.why_not(workload, variant):
        warn(f"The config's optimizations are not timed: {reason}.")
        return []
    return [variant]


def _measure(
    optimizations: Sequence[str] = (),
    reference: str = "baseline",
    budget: float | None = None,
    timers: str | None = None,
    **flags: Any,
) -> Reported:
    """Run `bench`, or with a budget `tune`. Add the run's projection, and choose the reference."""
    from sacnb.optimizations.variants import variant_name

    from .runs.project import default_variants, with_projection

    options = _taken(flags, Method.__dataclass_fields__)
    workload = _workload(flags)
    run = read_run(workload.source["run"], timers) if "run" in flags else timers and read_run(timers_file(timers))
    _warn_of_unused(flags | options, workload)
    with _progress() as monitor:
        if budget is None:
            usual = default_variants() if run else ["fast"]
            if "config" in flags and not optimizations:
                usual += _configured_variant(flags["config"], workload)
            names = list(map(variant_name, optimizations or usual))
            if (reference := variant_name(reference)) not in ("baseline", *names):
                names.insert(0, reference)
            result = sacnb.bench(workload, list(dict.fromkeys(names)), monitor=monitor, **options)
        else:
            result = sacnb.tune(workload, budget, monitor=monitor, **options)
    if run:
        with_projection(result, run, workload)
    if reference in ("baseline", *result.possible_references):
        return result.against(reference)
    result.notes.append(f"The reference is the baseline, because {reference} was not verified.")
    return result


def _list() -> str:
    from sacnb.optimizations.catalogue import CATALOGUE

    rows = [["name", "available", "what it does"]]
    for entry in CATALOGUE.values():
        value = ""
        if entry.option:
            value = f"={entry.option.hint}" if entry.is_setting else f"[={entry.option.hint}]"
        available = "yes"
        if reason := entry.unavailable():
            available = "no"
        elif reason := entry.limitation():
            available = "partly"
        rows.append([entry.name + value, available, entry.summary + (f" Here, {reason}." if reason else "")])
    return plain_table(rows)


def _inspect(file: str, **flags: Any) -> str:
    if (saved := load_saved(file)) is not None:
        return saved.to_json() if "json" in flags else str(saved)
    facts = sacnb.inspect_file(file, flags.get("image_layout"))
    if "json" in flags:
        for warning in facts.pop("warnings", ()):
            warn(f"{file}: {warning}")
        return json.dumps(facts, indent=2)
    for progress in facts.get("progress", {}).values():
        print(f"{progress.pop('sentence')}\n")
    if earlier := facts.pop("earlier", None):
        print(f"{earlier}\n")
    if diagnosis := facts.pop("diagnosis", None):
        print(f"{msgspec.convert(diagnosis, Diagnosis)}\n")
        del facts["seconds"]  # they are in the diagnosis
    style = None if any(isinstance(value, dict | list) for value in facts.values()) else False  # block style at the top
    return yaml.safe_dump(facts, sort_keys=False, allow_unicode=True, width=120, default_flow_style=style).rstrip()


def _compare(runs: list[str], against: Sequence[str] = ()) -> Reported:
    if not against and len(runs) != 2:
        raise InputError("give two runs or two saved results, or several seeds a side: A1 A2 A3 --against B1 B2 B3")
    return compare(runs, against) if against else compare(runs[:1], runs[1:])


def _train(**flags: Any) -> object:
    from .training.command import UNITY_FLAGS, TrainCommand

    with _progress() as monitor:
        return TrainCommand(_taken(flags, UNITY_FLAGS), **flags).run(monitor)


def _trial(**flags: Any) -> Reported:
    if "config" in flags and (unused := flags.keys() & {"unity_ms", "agents", "trainer_type"}):
        raise InputError(f"{flag_of(unused.pop())} is for the ball task: a build and its config have their own")
    with _progress(says_stages=True) as monitor:
        return sacnb.trial(monitor=monitor, **flags)


COMMANDS: dict[str, Callable[..., Any]] = {
    "doctor": doctor,
    "list": _list,
    "bench": _measure,
    "tune": partial(_measure, budget=TUNING_SECONDS),
    "inspect": _inspect,
    "compare": _compare,
    "trial": _trial,
    "train": _train,
}


def _save(result: Any, outputs: NamedValues) -> bool:
    """Write each requested output file, even if another fails. Return whether all were written."""
    all_saved = True
    for kind, path in outputs.items():
        try:
            if kind == "out":
                write_atomically(path, result.to_json())
            elif kind == "plot":
                from .export import save_plot

                save_plot(result, path)
            else:
                sacnb.report(result, path)
        except Exception as error:
            print(f"sacnb: --{kind} was not written: {describe(error)}", file=sys.stderr)
            all_saved = False
    return all_saved


def _run(command: str, imports: Sequence[str] = (), **flags: Any) -> int:
    """Check the output paths, run the command, print and save its result, and return the exit code."""
    outputs = _taken(flags, ["out", "plot", "report"])
    if not outputs.get("plot", ".png").lower().endswith((".png", ".svg", ".pdf")):
        raise InputError(f"{outputs['plot']}: a plot is written as .png, .svg or .pdf")
    for path in outputs.values():
        check_writable(path)
    if imports:
        from sacnb.optimizations.catalogue import run_imports

        run_imports(imports)
    as_json = command == "compare" and flags.pop("json", False)
    result = COMMANDS[command](**flags)
    try:
        print(result.to_json() if as_json else result, flush=True)
    finally:  # save the files even if stdout is a closed pipe
        all_saved = getattr(result, "is_empty", False) or _save(result, outputs)
    if getattr(result, "stopped", False):
        return INTERRUPTED
    return getattr(result, "exit_code", 0) if all_saved else BAD_INPUT


def _show_warning(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
    source = "sacnb: warning" if issubclass(category, SacnbWarning) else category.__name__
    print(f"{source}: {message}", file=sys.stderr)


def main(words: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code. `words` defaults to the process's arguments."""
    words = list(sys.argv[1:] if words is None else words)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot encode every character
    try:
        if words[:1] == ["lab"]:
            return open_lab(words[1:])
        with warnings.catch_warnings():
            warnings.simplefilter("always", SacnbWarning)
            warnings.showwarning = _show_warning
            return _run(**parse(words))
    except SacnbError as error:
        print(f"sacnb: {error}", file=sys.stderr)
        return BAD_INPUT
    except BrokenPipeError:  # as with `sacnb list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (KeyboardInterrupt, StoppedError):
        return INTERRUPTED
