"""Widgets that choose a workload: a preset or the user's files, and its sizes."""

import tempfile
import warnings
from pathlib import Path, PureWindowsPath
from typing import Any

import ipywidgets as widgets
import traitlets

from sacnb import markup
from sacnb.errors import InputError, SacnbWarning, describe
from sacnb.files import example_folder, user_path, write_atomically
from sacnb.view.panel import row
from sacnb.workloads.load import load_workload, preset_names
from sacnb.workloads.workload import CHOICES, Workload, format_shapes, parse_shapes, parse_sizes

OWN_FILES, GIVEN = "your own files", "given in the cell"
NUMBERS = {"batch_size": "batch", "hidden_units": "width", "num_layers": "layers"}
MORE_NUMBERS = {
    "continuous": "continuous",
    "memory_size": "memory",
    "sequence_length": "sequence",
    "replay_size": "replay rows",
}
PATHS = {
    "config": "trainer YAML",
    "demo": ".demo file, or a folder of them",
    "run": "results/<run-id> folder, or timers.json",
    "checkpoint": "checkpoint.pt, for the starting weights",
}
UPLOADS = {".yaml": "config", ".yml": "config", ".demo": "demo", ".json": "run", ".pt": "checkpoint"}


def field(kind: Any, label: str, width: int = 150, **options: Any) -> Any:
    look = {
        "style": {"description_width": "auto"},
        "layout": widgets.Layout(width=f"{width}px", margin="2px 14px 2px 0"),
    }
    return kind(description=label, **look, **options)


class WorkloadControls(widgets.VBox):
    """`workload` is what the controls show now, or raises the reason why they show none."""

    changes = traitlets.Int()  # observe this to follow the workload

    def __init__(self, workload: Workload | str = "3DBall", **files: Any) -> None:
        self._given = workload if isinstance(workload, Workload) else None
        self._loaded: Workload | None = None
        self._problem: Exception | None = None
        self._typed_shapes: dict[str, Any] = {"observations": [8], "continuous": 2}  # until the user types theirs
        self._filling, self._uploads = False, tempfile.TemporaryDirectory(prefix="sacnb-uploads-")
        first = OWN_FILES if files else GIVEN if isinstance(workload, Workload) else load_workload(workload).name
        choices = [GIVEN] * bool(self._given) + [*preset_names(), OWN_FILES]
        self.picker = field(widgets.Dropdown, "Workload", 240, options=choices, value=first)
        self.sizes = {name: field(widgets.IntText, label) for name, label in (NUMBERS | MORE_NUMBERS).items()}
        self.sizes |= {
            "observations": field(
                widgets.Text, "observations", 270, placeholder="such as 3x64x84, 8", continuous_update=False
            ),
            "branches": field(widgets.Text, "branches", 180, placeholder="such as 3, 2", continuous_update=False),
            "vis_encode_type": field(widgets.Dropdown, "image encoder", 250, options=CHOICES["vis_encode_type"]),
            "normalize": field(widgets.Checkbox, "normalize", 110, indent=False),
        }
        self.paths = {
            name: field(
                widgets.Text, name, 480, value=str(files.get(name, "")), placeholder=hint, continuous_update=False
            )
            for name, hint in PATHS.items()
        }
        for path in self.paths.values():
            path.style.description_width = "75px"
        self.behavior = field(
            widgets.Text,
            "behaviour",
            280,
            value=files.get("behavior", ""),
            placeholder="if there are several",
            continuous_update=False,
        )
        layouts = {"detect": None, "channel-first": "chw", "channel-last": "hwc"}
        self.image_layout = field(widgets.Dropdown, "image layout", 220, options=layouts)
        self.upload = widgets.FileUpload(accept=",".join(UPLOADS), multiple=True, description="Upload")
        self.own_files = widgets.VBox([row(*self.paths.values()), row(self.behavior, self.image_layout, self.upload)])
        self.summary = widgets.HTML()
        more = [self.sizes[name] for name in ("observations", "continuous", "branches", "normalize", "vis_encode_type")]
        more += [self.sizes[name] for name in ("memory_size", "sequence_length", "replay_size")]
        self.more = widgets.Accordion([row(*more)], titles=["Shapes, memory and more sizes"])
        super().__init__(
            [row(self.picker, *(self.sizes[name] for name in NUMBERS)), self.own_files, self.more, self.summary]
        )
        for source in (self.picker, self.behavior, self.image_layout, *self.paths.values()):
            source.observe(lambda _: self._load(), "value")
        for size in self.sizes.values():
            size.observe(lambda _: None if self._filling else self._refresh(), "value")
        self.upload.observe(lambda _: self._receive(), "value")
        self._load()

    def path(self, name: str) -> str | None:
        return self.paths[name].value.strip().strip('"') or None  # Explorer's "Copy as path" adds quotes

    def _receive(self) -> None:
        for upload in self.upload.value:
            name = PureWindowsPath(upload["name"]).name
            try:
                if not (kind := UPLOADS.get(Path(name).suffix.lower())):
                    raise InputError(f"{name}: upload a .yaml, .demo, .json or .pt file")
                target = Path(tempfile.mkdtemp(dir=self._uploads.name), name)
                self.paths[kind].value = str(write_atomically(target, bytes(upload["content"])))
            except InputError as error:
                self.summary.value = markup.styled(markup.paragraph(error, "problem"))

    def _read_files(self) -> Workload:
        files: dict[str, Any] = {name: self.path(name) for name in PATHS}
        examples = [name for name, path in files.items() if path and Path(path).is_relative_to(example_folder())]
        if len(examples) < sum(map(bool, files.values())):  # the example's files must not mix with the user's
            for name in examples:
                self.paths[name].value, files[name] = "", None
        if files["run"] and not user_path(files["run"]).is_dir():
            files["run"] = None  # a timers.json alone says nothing about the workload
        if not any(files[name] for name in ("config", "demo", "run")):
            raise InputError("Give a trainer config, a recording or a run's folder, or upload them.")
        shapes = {} if files["demo"] else self._typed_shapes
        self.more.selected_index = 0 if shapes else self.more.selected_index
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", SacnbWarning)  # they are shown as notes
            behavior = self.behavior.value.strip() or None
            return load_workload(**files, behavior=behavior, image_layout=self.image_layout.value, **shapes)

    def _load(self) -> None:
        if self._filling:
            return
        choice = self.picker.value
        self.own_files.layout.display = None if choice == OWN_FILES else "none"
        self._filling = True
        try:
            loaded = (
                self._read_files() if choice == OWN_FILES else self._given if choice == GIVEN else load_workload(choice)
            )
            assert loaded is not None
            texts = {
                "observations": format_shapes(loaded.observations),
                "branches": ", ".join(map(str, loaded.branches)),
            }
            for name, size in self.sizes.items():
                size.value = texts.get(name, getattr(loaded, name))
                size.disabled = bool(loaded.episodes) and name in ("observations", "continuous", "branches")
            self._loaded, self._problem = loaded, None
        except Exception as error:
            self._loaded, self._problem = None, error
        self._filling = False
        self._refresh()

    @property
    def workload(self) -> Workload:
        if self._loaded is None:
            raise InputError(describe(self._problem) if self._problem else "no workload is chosen")
        sizes = {name: size.value for name, size in self.sizes.items()}
        shapes = {"observations": parse_shapes(sizes["observations"]), "branches": parse_sizes(sizes["branches"])}
        return self._loaded.resized(**sizes | shapes)

    def _refresh(self) -> None:
        try:
            workload = self.workload
            data = f"{workload.replay_rows:,} {'recorded' if workload.episodes else 'synthetic'} transitions"
            notes = list(workload.notes)
            if self.picker.value == OWN_FILES and not workload.episodes:
                self._typed_shapes = {
                    name: getattr(workload, name) for name in ("observations", "continuous", "branches")
                }
                notes.append("Without a demo the shapes are unknown: type your observations and actions above.")
            self.summary.value = markup.styled(markup.paragraph(f"{workload}; {data}", "quiet"), markup.bullets(notes))
        except InputError as error:
            self.summary.value = markup.styled(markup.paragraph(error, "problem"))
        self.changes += 1
