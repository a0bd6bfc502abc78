"""The panel that compares two training runs, or two saved results."""

from collections.abc import Sequence
from pathlib import Path

from ipywidgets import HTML, Text

from sacnb.core.errors import InputError
from sacnb.core.files import PathLike, example_folder

from ..jobs import Monitor
from ..readers.run_folder import stamps_of
from ..report import Reported, paragraph
from ..saved import compare
from . import follow, row, text_field, write
from .panel import Job, Panel
from .state import PanelState, Settings
from .upload import opened

HINT = "results/<run-id> or a zip of it; several seeds as a; b; c"
REQUEST = "Give two runs of the same game, and press Run."
Side = PathLike | Sequence[PathLike]


def _as_text(side: Side) -> str:
    return "; ".join(map(str, side)) if isinstance(side, list | tuple) else str(side or "")


def _paths_in(text: Text) -> list[str]:
    """Return the paths between semicolons, without surrounding spaces and quotes."""
    paths = (part.strip().strip('"') for part in text.value.split(";"))
    return [path for path in paths if path]


def _is_example(text: Text) -> bool:
    return any(Path(path).is_relative_to(example_folder()) for path in _paths_in(text))


class ComparePanel(Panel):
    """A panel for `compare_runs`: it shows two training runs' learning curves and time per step.

    Given two saved results, it shows them as `compare_results` does.

    Args:
        first: A `results/<run-id>` folder, or a list of them with one for each seed.
        second: The run or the seeds to compare with the first.
        folder: Where Export saves its files.

    Example:
        sacnb.ComparePanel("results/before", "results/after").launch()
    """

    def __init__(self, first: Side = "", second: Side = "", folder: PathLike = "exports") -> None:
        given = {"first run": first, "second run": second}
        self.paths = [text_field(label, 470, HINT, _as_text(side)) for label, side in given.items()]
        self.request = HTML()
        self._drop_example()
        follow(self._drop_example, self.paths[0])
        super().__init__(row(*self.paths), folder=folder)
        self.run_area.children += (self.request,)

    def _drop_example(self) -> None:
        """Take the example out of the second field once the first has a run of the user's."""
        first, second = self.paths
        if _paths_in(first) and not _is_example(first) and _is_example(second):
            second.value = ""

    @property
    def _sides(self) -> list[list[str]]:
        return list(map(_paths_in, self.paths))

    def settings(self) -> Settings:
        sides = zip(self.paths, self._sides, strict=True)
        return {f"the {text.description}": (paths, stamps_of(*paths)) for text, paths in sides}

    def draw(self, state: PanelState) -> None:
        super().draw(state)
        write(self.request, paragraph("" if all(self._sides) or state.error else REQUEST, "notice"))

    def press_run(self) -> None:
        """Run, unless a run is missing. The panel asks for that one already."""
        if all(self._sides):
            self.run()

    def job(self) -> Job:
        first, second = self._sides
        if not (first and second):
            raise InputError(REQUEST)

        def comparing(monitor: Monitor) -> Reported:
            return compare(list(map(opened, first)), list(map(opened, second)))

        return comparing
