"""Widgets that choose a workload: a preset or the user's files, and its sizes."""

import warnings
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

from ipywidgets import HTML, Dropdown, ToggleButton

from sacnb.core.errors import InputError, SacnbWarning, describe
from sacnb.core.files import example_folder
from sacnb.core.presets import preset_names
from sacnb.core.settings import SMALLEST_IMAGE_SIDE
from sacnb.core.text import counted, format_shapes, parse_shapes, parse_sizes
from sacnb.core.workload import Workload

from ..readers.load import MissingShapesError, load_workload
from ..readers.run_folder import Stamps, run_names, runs_in, stamps_of
from ..report import bullets, paragraph
from ..runs.timers import read_timers
from . import (
    Choices,
    Controls,
    algorithm_field,
    checkbox,
    column,
    field,
    follow,
    number_field,
    path_in,
    reveal,
    row,
    set_values,
    text_field,
    values_of,
    write,
)
from .upload import FOLDER, Upload, by_kind, opened, store, store_tree

OWN_FILES = "your own files"
GIVEN = "given in the cell"
MAIN_SIZES = 3  # the rest are under "More sizes"
SHAPES = ("observations", "continuous", "branches")
PLACEHOLDER_NOTE = "These files do not tell the shapes, so those here are a guess: type your observations and actions."
PATHS = {
    "run": "results/<run-id> folder; it is enough on its own",
    "config": "trainer YAML",
    "demo": ".demo file, or a folder of them",
    "checkpoint": "checkpoint.pt, for the starting weights",
}
FILE_OPTIONS = {*PATHS, "behavior"}


def _field_value(workload: Workload, name: str) -> Any:
    """Return a workload's attribute in the form that its input shows."""
    texts = {"observations": format_shapes(workload.observations), "branches": ", ".join(map(str, workload.branches))}
    return texts.get(name, getattr(workload, name))


class WorkloadControls(Controls):
    """Inputs that choose a workload from a preset or from files, and edit its sizes. Panels can share them.

    Args:
        workload: A preset's name or a `Workload`.
        trainer_type: The algorithm, such as "sac" or "ppo", unless a config or the `Workload` sets it.
        files: `run`, `config`, `demo`, `checkpoint` and `behavior`, as for `load_workload`. They override `workload`.

    Example:
        controls = sacnb.WorkloadControls("PushBlock")
        sacnb.Experiment(controls, ["fast"]).launch()
    """

    def __init__(
        self, workload: Workload | str = "3DBall", *, trainer_type: str = Workload.trainer_type, **files: Any
    ) -> None:
        if unknown := files.keys() - FILE_OPTIONS:
            raise InputError(f"there is no option {min(unknown)!r}: for other sizes, pass a Workload")
        self._given = workload if isinstance(workload, Workload) else None
        self._loaded: Workload | None = None
        # For each size that the user typed, the loaded value that it overrides. When that changes, the edit is dropped.
        self._typed: Choices = {}
        self._typed_for: object = None  # the files and the behaviour that the typed sizes belong to
        self._opened_run: str | None = None  # the run's path, or for a zip the folder into which it is unpacked
        self._filling = Lock()  # held while the controls set their own inputs, which is not a user's edit
        first = GIVEN if isinstance(workload, Workload) else load_workload(workload).name
        choices = [*([GIVEN] if self._given else []), *preset_names(), OWN_FILES]
        self.picker = field(Dropdown, "Workload", 215, options=choices, value=OWN_FILES if files else first)
        self.algorithm = algorithm_field(trainer_type)
        self.sizes = {
            "batch_size": number_field("batch"),
            "hidden_units": number_field("width"),
            "num_layers": number_field("layers"),
            "observations": text_field("observations", 270, "such as 3x64x84, 8"),
            "branches": text_field("branches", 180, "such as 3, 2"),
            "continuous": number_field("continuous"),
            "memory_size": number_field("memory"),
            "sequence_length": number_field("sequence"),
            "replay_size": number_field("replay rows"),
            "vis_encode_type": field(Dropdown, "image encoder", 250, options=list(SMALLEST_IMAGE_SIDE)),
            "normalize": checkbox("normalize"),
        }
        self.paths = {name: text_field(name, 430, hint, files.get(name)) for name, hint in PATHS.items()}
        for path in self.paths.values():
            path.style.description_width = "75px"
        self.behavior = text_field("behaviour", 260, "if there are several", files.get("behavior"))
        self.image_layout = field(
            Dropdown,
            "image layout",
            220,
            options={"detect": None, "channel-first": "chw", "channel-last": "hwc"},
            index=0,
        )
        self.upload = Upload(layout={"margin": "0 12px 0 0"})
        self.folder_upload = Upload(takes_folder=True)
        self.upload_note = HTML()
        self.summary = HTML()
        self.runs = field(Dropdown, "which run", 260)
        self._say_of_files(f"A relative path starts from {Path.cwd()}.")
        self.own_files = column(
            row(*self.paths.values()),
            row(self.folder_upload, self.upload, self.runs, self.behavior, self.image_layout),
            self.upload_note,
        )
        self.show_more = field(ToggleButton, "More sizes", 100, tooltip="Shapes, memory and the replay buffer")
        sizes = list(self.sizes.values())
        self.more = row(*sizes[MAIN_SIZES:])
        reveal(self.more, False)
        main = row(self.picker, self.algorithm, *sizes[:MAIN_SIZES], self.show_more)
        super().__init__([main, self.own_files, self.more, self.summary])
        # The inputs other than the sizes, in the order in which they must be restored.
        sources = {
            **self.paths,
            "which run": self.runs,
            "behavior": self.behavior,
            "image_layout": self.image_layout,
            "algorithm": self.algorithm,
        }
        self._remembered = {"workload": self.picker, **sources, "more": self.show_more}
        self.show_more.observe(lambda change: reveal(self.more, change.new), "value")
        follow(self._pick, self.picker)
        follow(self._keep_typed_sizes, self.algorithm)
        follow(self._load, *sources.values())
        for name, size in self.sizes.items():
            follow(partial(self._edit, name), size)
        for upload in (self.upload, self.folder_upload):
            upload.observe(self._receive, "value")
            upload.observe(lambda change: self._say_of_files(change.new, "problem"), "refusal")
        self._load()

    def choices(self) -> Choices:
        """Return the inputs' values. Only typed sizes are included: the others follow the files, which may change."""
        typed = {name: self.sizes[name].value for name in self._typed}
        return values_of(self._remembered) | {"typed": typed}

    def choose(self, choices: Choices) -> None:
        set_values(self._remembered, choices)
        if isinstance(typed := choices.get("typed"), dict):
            set_values(self.sizes, typed)

    def restore(self, chosen: Choices, edited: Choices) -> None:
        """If the cell names another workload or other files, drop what the user chose for the earlier ones."""
        if edited.keys() & {"workload", *FILE_OPTIONS}:
            chosen = {name: chosen[name] for name in ("algorithm", "more") if name in chosen}
        super().restore(chosen, edited)

    def path(self, name: str) -> str | None:
        return path_in(self.paths[name])

    @property
    def run_path(self) -> str | None:
        """The path of the chosen run, or None if the workload does not come from one."""
        return self.runs.value or self._opened_run if self.picker.value == OWN_FILES else None

    def _say_of_files(self, text: str, kind: str = "quiet") -> None:
        write(self.upload_note, paragraph(text, kind))

    def _receive(self, change: Any) -> None:
        """Store an upload, fill in its paths and reload the workload. An `InputError` becomes the upload's refusal."""
        if not (files := change.new):
            return
        if change.owner.takes_folder:
            paths = {"run": store_tree(files)}
            names = counted(len(files), "file")
        else:
            paths = {kind: store(group) for kind, group in by_kind(files).items()}
            names = ", ".join(file["name"] for file in files)
        message = f"Uploaded {names} into {FOLDER.resolve()}."
        if "demo" in paths and self.path("demo"):
            message += " This replaces the earlier recording; choose several at once to join them."
        is_new_run = "run" in paths and paths["run"].is_dir()  # a timers.json alone needs the other files
        if is_new_run and (old := [name for name in PATHS if name not in paths and self.path(name)]):
            message += f" It takes the place of the earlier {' and '.join(old)}."
        self._say_of_files(message)
        with self._filling:
            if is_new_run:
                self._typed = {}
                for text in (*self.paths.values(), self.behavior):
                    text.value = ""
            for kind, path in paths.items():
                self.paths[kind].value = str(path)
        self._load()

    def _open_run(self) -> None:
        """Unpack the run if it is a zip, and fill the run menu, latest first, if the path holds several runs."""
        self._opened_run = None
        runs = []
        try:
            self._opened_run = opened(self.path("run") or "") or None
            with suppress(InputError):  # reading the run reports a bad path
                runs = runs_in(self._opened_run) if self._opened_run else []
        finally:  # a bad zip must not leave the earlier runs in the menu
            self._offer(runs)

    def _offer(self, runs: list[Path]) -> None:
        options = {name: str(run) for name, run in run_names(runs).items() if runs[1:]}
        if options != dict(self.runs.options):
            self.runs.options = options
            self.runs.value = next(iter(options.values()), None)
        reveal(self.runs, options)

    def stamps(self) -> Stamps:
        """Return the stamps of the chosen files, to detect when one changes."""
        if self.picker.value != OWN_FILES:
            return []
        return stamps_of(*dict.fromkeys([*map(self.path, PATHS), self.run_path]))

    def _read_files(self) -> Workload:
        """Load the workload from the chosen files, with placeholder shapes if the files have none."""
        files = {name: self.path(name) for name in PATHS}
        examples = [name for name, path in files.items() if path and Path(path).is_relative_to(example_folder())]
        if len(examples) < sum(map(bool, files.values())):  # the example's files must not mix with the user's
            for name in examples:
                self.paths[name].value = ""
                files[name] = None
        self._open_run()
        run = self.run_path
        if run and run.lower().endswith(".json"):
            read_timers(run)  # raises for any other file
            run = None  # a timers.json alone says nothing about the workload
        files |= {"run": run, "behavior": path_in(self.behavior), "image_layout": self.image_layout.value}
        if not (run or files["config"]):
            if not files["demo"]:
                raise InputError("To time the update, give or upload a run's folder, a trainer config or a recording.")
            files["trainer_type"] = self.algorithm.value
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SacnbWarning)  # they are shown as notes
            with suppress(MissingShapesError):
                return load_workload(**files)
            self._lacks_shapes = self.show_more.value = True
            return load_workload(**files, observations=[8], continuous=2)  # until the user types the shapes

    def _pick(self) -> None:
        self._typed = {}
        self._typed_for = None
        self._load()

    def _keep_typed_sizes(self) -> None:
        """Keep the typed sizes when the user picks another algorithm, whose preset has other ones."""
        if not self._filling.locked():
            self._typed = dict.fromkeys(self._typed)

    def _edit(self, name: str) -> None:
        if not self._filling.locked():
            self._typed[name] = self._loaded and _field_value(self._loaded, name)
            self._refresh()

    def _fill(self, loaded: Workload) -> None:
        """Show the loaded workload's sizes, and keep the typed sizes that still apply."""
        source = loaded.source.get("config"), loaded.source.get("run"), loaded.name
        if self._typed_for not in (None, source):
            self._typed = {}
        self._typed_for = source
        self.algorithm.value = loaded.trainer_type
        self.algorithm.disabled = loaded is self._given or "config" in loaded.source  # both set the algorithm
        earlier = self._typed
        self._typed = {}
        for name, size in self.sizes.items():
            given = _field_value(loaded, name)
            if name in earlier and earlier[name] in (None, given) and not (loaded.episodes and name in SHAPES):
                self._typed[name] = given
            else:
                size.value = given
            size.disabled = bool(loaded.episodes) and name in SHAPES

    def _load(self) -> None:
        if self._filling.locked():
            return
        choice = self.picker.value
        reveal(self.own_files, choice == OWN_FILES)
        self._lacks_shapes = False
        with self._filling:
            try:
                if choice == OWN_FILES:
                    self._loaded = self._read_files()
                elif self._given and choice == GIVEN:
                    self._loaded = self._given
                else:
                    self._loaded = load_workload(choice, trainer_type=self.algorithm.value)
                self._fill(self._loaded)
            except Exception as error:
                self._loaded = None
                self._problem = describe(error)
        self._loaded_stamps = self.stamps()
        self._refresh()

    def reload_changed_files(self) -> None:
        if self.stamps() != self._loaded_stamps:
            self._load()

    @property
    def workload(self) -> Workload:
        """The workload that the controls show, reloaded if its files changed. Raises `InputError` if it is invalid."""
        self.reload_changed_files()
        return self._as_edited()

    def _as_edited(self) -> Workload:
        if self._loaded is None:
            raise InputError(self._problem)
        sizes = values_of(self.sizes)
        shapes = {"observations": parse_shapes(sizes["observations"]), "branches": parse_sizes(sizes["branches"])}
        workload = self._loaded.resized(**sizes | shapes)
        if self._lacks_shapes and not self._typed.keys() & SHAPES:
            return replace(workload, notes=(*workload.notes, PLACEHOLDER_NOTE))
        return workload

    @property
    def identity(self) -> object:
        """A key that is equal for two workloads only if a timing of one is valid for the other."""
        return self.workload.settings(), self.image_layout.value, self._loaded_stamps

    def _refresh(self) -> None:
        try:
            workload = self._as_edited()
            data = f"{workload.replay_rows:,} {'recorded' if workload.episodes else 'synthetic'} transitions"
            write(self.summary, paragraph(f"{workload}; {data}", "quiet"), bullets(workload.notes, "quiet"))
        except InputError as error:
            write(self.summary, paragraph(error, "problem"))
        self.changes += 1


WorkloadChoice = WorkloadControls | Workload | str


def controls_for(choice: WorkloadChoice) -> WorkloadControls:
    """Return `choice` if it is a `WorkloadControls`, so that panels can share it, else new controls for it."""
    return choice if isinstance(choice, WorkloadControls) else WorkloadControls(choice)
