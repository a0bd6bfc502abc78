"""Widgets that choose a workload: a preset or the user's files, and its sizes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ipywidgets import HTML, Checkbox, Dropdown, IntText, ToggleButton, Widget

from sacnb.core.errors import InputError, SacnbWarning, describe
from sacnb.core.files import example_folder, user_path
from sacnb.core.text import counted
from sacnb.core.workload import SMALLEST_IMAGE_SIDE, Workload, format_shapes, parse_shapes, parse_sizes, preset_names

from ..readers.load import MissingShapesError, load_workload
from ..readers.run_folder import run_names, runs_in
from ..report import bullets, paragraph
from .fields import (
    Choices,
    Controls,
    algorithm_field,
    column,
    field,
    follow,
    path_in,
    reveal,
    row,
    set_values,
    text_field,
    values_of,
    write,
)
from .upload import FOLDER, Upload, by_kind, store, store_tree

OWN_FILES = "your own files"
GIVEN = "given in the cell"
NUMBERS = {"batch_size": "batch", "hidden_units": "width", "num_layers": "layers"}
MORE_NUMBERS = {
    "continuous": "continuous",
    "memory_size": "memory",
    "sequence_length": "sequence",
    "replay_size": "replay rows",
}
SHAPES = ("observations", "continuous", "branches")
PLACEHOLDER_SHAPES: dict[str, Any] = {"observations": [8], "continuous": 2}  # until the user types theirs
PLACEHOLDER_NOTE = "These files do not tell the shapes, so those here are a guess: type your observations and actions."
PATHS = {
    "run": "results/<run-id> folder; it is enough on its own",
    "config": "trainer YAML",
    "demo": ".demo file, or a folder of them",
    "checkpoint": "checkpoint.pt, for the starting weights",
}
READ_IN_A_FOLDER = ("*.demo", "configuration.yaml", "*.onnx", "*/checkpoint.pt", "timers.json", "run_logs/timers.json")


class _Edit(NamedTuple):
    """A size that the user typed. It is dropped when the loaded value that it overrides changes."""

    value: Any
    overrides: Any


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
        if unknown := files.keys() - {*PATHS, "behavior"}:
            raise InputError(f"there is no option {min(unknown)!r}: for other sizes, pass a Workload")
        self._given = workload if isinstance(workload, Workload) else None
        self._loaded: Workload | None = None
        self._problem = ""
        self._lacks_shapes = False
        self._edits: dict[str, _Edit] = {}
        self._shapes_belong_to: object = None
        self._loaded_stamps: object = None
        self._filling = False
        first = OWN_FILES if files else GIVEN if isinstance(workload, Workload) else load_workload(workload).name
        choices = [*preset_names(), OWN_FILES]
        if self._given:
            choices.insert(0, GIVEN)
        self.picker = field(Dropdown, "Workload", 215, options=choices, value=first)
        self.algorithm = algorithm_field(trainer_type)
        self.sizes = {name: field(IntText, label, 120) for name, label in NUMBERS.items()}
        self.sizes |= {
            "observations": text_field("observations", 270, "such as 3x64x84, 8"),
            "branches": text_field("branches", 180, "such as 3, 2"),
            **{name: field(IntText, label) for name, label in MORE_NUMBERS.items()},
            "vis_encode_type": field(Dropdown, "image encoder", 250, options=list(SMALLEST_IMAGE_SIDE)),
            "normalize": field(Checkbox, "normalize", 110, indent=False),
        }
        self.paths = {name: text_field(name, 430, hint, files.get(name)) for name, hint in PATHS.items()}
        for path in self.paths.values():
            path.style.description_width = "75px"
        self.behavior = text_field("behaviour", 260, "if there are several", files.get("behavior"))
        layouts = {"detect": None, "channel-first": "chw", "channel-last": "hwc"}
        self.image_layout = field(Dropdown, "image layout", 220, options=layouts, index=0)
        self.upload = Upload()
        self.folder_upload = Upload(takes_folder=True)
        self.upload.layout.margin = "0 12px 0 0"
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
        self.more = row(*(size for name, size in self.sizes.items() if name not in NUMBERS))
        reveal(self.more, False)
        main = row(self.picker, self.algorithm, *(self.sizes[name] for name in NUMBERS), self.show_more)
        super().__init__([main, self.own_files, self.more, self.summary])
        self._connect()
        self._load()

    def _connect(self) -> None:
        self.show_more.observe(lambda change: reveal(self.more, change.new), "value")
        follow(self.picker, self._pick)
        for source in (self.algorithm, self.behavior, self.image_layout, self.runs, *self.paths.values()):
            follow(source, self._load)
        for name, size in self.sizes.items():
            size.observe(partial(self._edit, name), "value")
        for upload in (self.upload, self.folder_upload):
            upload.observe(self._receive, "value")
            upload.observe(lambda change: self._say_of_files(change.new, "problem"), "refusal")

    @property
    def _sources(self) -> dict[str, Widget]:
        """The inputs other than the sizes, in the order in which they must be restored."""
        first = {"workload": self.picker, **self.paths, "which run": self.runs, "behavior": self.behavior}
        return first | {"image_layout": self.image_layout, "algorithm": self.algorithm, "more": self.show_more}

    def choices(self) -> Choices:
        """Return the inputs' values. Only typed sizes are included: the others follow the files, which may change."""
        typed = {name: edit.value for name, edit in self._edits.items()}
        return values_of(self._sources) | {"typed": typed}

    def choose(self, choices: Choices) -> None:
        set_values(self._sources, choices)
        if isinstance(typed := choices.get("typed"), dict):
            set_values(self.sizes, typed)

    def path(self, name: str) -> str | None:
        return path_in(self.paths[name])

    @property
    def run_path(self) -> str | None:
        """The path of the chosen run, or None if the workload does not come from one."""
        return self.runs.value or self.path("run") if self.picker.value == OWN_FILES else None

    @contextmanager
    def _filling_fields(self) -> Iterator[None]:
        """Set inputs in this context without treating the changes as user edits."""
        self._filling = True
        try:
            yield
        finally:
            self._filling = False

    def _say_of_files(self, text: str, kind: str = "quiet") -> None:
        write(self.upload_note, paragraph(text, kind))

    def _receive(self, change: Any) -> None:
        """Store an upload, fill in its paths and reload the workload."""
        if not (files := change.new):
            return
        try:
            if change.owner is self.folder_upload:
                paths = {"run": store_tree(files)}
                names = counted(len(files), "file")
            else:
                paths = {kind: store(group) for kind, group in by_kind(files).items()}
                names = ", ".join(file["name"] for file in files)
        except InputError as error:
            self._say_of_files(f"Not uploaded: {error}", "problem")
            return
        message = f"Uploaded {names} into {FOLDER.resolve()}."
        if "demo" in paths and self.path("demo"):
            message += " This replaces the earlier recording; choose several at once to join them."
        is_new_run = "run" in paths and paths["run"].is_dir()  # a timers.json alone needs the other files
        if is_new_run and (old := [name for name in PATHS if name not in paths and self.path(name)]):
            message += f" It takes the place of the earlier {' and '.join(old)}."
        self._say_of_files(message)
        with self._filling_fields():
            if is_new_run:
                self._edits = {}
                for text in (*self.paths.values(), self.behavior):
                    text.value = ""
            for kind, path in paths.items():
                self.paths[kind].value = str(path)
        self._load()

    def _offer_runs(self) -> None:
        """Fill the run menu, latest first, if the run path is a `results` folder with several runs."""
        runs: list[Path] = []
        with suppress(InputError):  # `_load` reports a bad path
            runs = runs_in(path) if (path := self.path("run")) else []
        options = {name: str(run) for name, run in run_names(runs).items() if runs[1:]}
        if options != dict(self.runs.options):
            self.runs.options = options
            self.runs.value = next(iter(options.values()), None)
        reveal(self.runs, bool(options))

    def stamps(self) -> list[tuple[str, int, int]]:
        """Return (path, size, modification time) for the chosen files, to detect when one changes."""
        if self.picker.value != OWN_FILES:
            return []
        stamps = []
        for name in PATHS:
            with suppress(OSError, ValueError):  # `_load` reports a bad path
                if not (text := self.run_path if name == "run" else self.path(name)):
                    continue
                path = user_path(text)
                inside = (file for pattern in READ_IN_A_FOLDER for file in sorted(path.glob(pattern)))
                for file in inside if path.is_dir() else [path]:
                    stamps.append((str(file), file.stat().st_size, file.stat().st_mtime_ns))
        return stamps

    def _read_files(self) -> Workload:
        """Load the workload from the chosen files, with placeholder shapes if the files have none."""
        files: dict[str, Any] = {name: self.path(name) for name in PATHS}
        examples = [name for name, path in files.items() if path and Path(path).is_relative_to(example_folder())]
        if len(examples) < sum(map(bool, files.values())):  # the example's files must not mix with the user's
            for name in examples:
                self.paths[name].value = ""
                files[name] = None
        self._offer_runs()
        files["run"] = self.run_path
        if files["run"] and user_path(files["run"]).is_file():
            files["run"] = None  # a timers.json alone says nothing about the workload
        if not any(files[name] for name in ("config", "demo", "run")):
            raise InputError("Give a run's folder, or a trainer config or a recording; or upload them.")
        files |= {"behavior": self.behavior.value.strip() or None, "image_layout": self.image_layout.value}
        if not (files["config"] or files["run"]):
            files["trainer_type"] = self.algorithm.value
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SacnbWarning)  # they are shown as notes
            self._lacks_shapes = False
            with suppress(MissingShapesError):
                return load_workload(**files)
            self._lacks_shapes = self.show_more.value = True
            return load_workload(**files, **PLACEHOLDER_SHAPES)

    def _pick(self) -> None:
        self._edits = {}
        self._shapes_belong_to = None
        self._load()

    def _edit(self, name: str, change: Any) -> None:
        if not self._filling:
            self._edits[name] = _Edit(change.new, _field_value(self._loaded, name) if self._loaded else None)
            self._refresh()

    def _fill(self, loaded: Workload) -> None:
        """Show the loaded workload's sizes, and keep the user's edits that still apply."""
        source = loaded.source.get("config"), loaded.name
        if loaded.episodes or self._shapes_belong_to not in (None, source):
            self._edits = {name: edit for name, edit in self._edits.items() if name not in SHAPES}
        self._shapes_belong_to = source
        self.algorithm.value = loaded.trainer_type
        self.algorithm.disabled = loaded is self._given or "config" in loaded.source  # both set the algorithm
        for name, size in self.sizes.items():
            given = _field_value(loaded, name)
            edit = self._edits.pop(name, None)
            if edit and edit.overrides in (None, given):
                self._edits[name] = _Edit(edit.value, given)
            size.value = self._edits[name].value if name in self._edits else given
            size.disabled = bool(loaded.episodes) and name in SHAPES

    def _load(self) -> None:
        if self._filling:
            return
        choice = self.picker.value
        reveal(self.own_files, choice == OWN_FILES)
        with self._filling_fields():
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

    @property
    def workload(self) -> Workload:
        """The workload that the controls show, reloaded if its files changed. Raises `InputError` if it is invalid."""
        if self.stamps() != self._loaded_stamps:
            self._load()
        return self._as_edited()

    def _as_edited(self) -> Workload:
        if self._loaded is None:
            raise InputError(self._problem)
        sizes = values_of(self.sizes)
        shapes = {"observations": parse_shapes(sizes["observations"]), "branches": parse_sizes(sizes["branches"])}
        workload = self._loaded.resized(**sizes | shapes)
        if self.picker.value == OWN_FILES and self._lacks_shapes and not self._edits.keys() & SHAPES:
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
