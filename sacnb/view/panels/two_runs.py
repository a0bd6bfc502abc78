"""The panel that sets two runs side by side."""

from collections.abc import Mapping

from sacnb.errors import InputError
from sacnb.files import PathLike
from sacnb.runs.comparison import RunComparison, compare_runs
from sacnb.view.comparison_plots import plot_comparison
from sacnb.view.figure import Plot
from sacnb.view.pages import comparison_page
from sacnb.view.panels.fields import path_in, row, text_field
from sacnb.view.panels.panel import Job, Panel
from sacnb.view.panels.state import Settings


class ComparePanel(Panel):
    name = "comparison"

    def __init__(self, first: PathLike = "", second: PathLike = "", folder: PathLike = "exports") -> None:
        given = {"first run": first, "second run": second}
        self.paths = [text_field(label, 470, "results/<run-id> folder", path) for label, path in given.items()]
        super().__init__(row(*self.paths), folder=folder)

    def settings(self) -> Settings:
        return {f"the {path.description}": path_in(path) for path in self.paths}

    def job(self) -> Job:
        first, second = map(path_in, self.paths)
        if not (first and second):
            raise InputError("Give the folders of two runs.")
        return lambda monitor: compare_runs(first, second)

    def figures(self, outcome: RunComparison) -> Mapping[str, Plot]:
        return {"comparison": plot_comparison(outcome)}

    def read(self, outcome: RunComparison) -> str:
        return outcome.answer_html()

    def details(self, outcome: RunComparison) -> str:
        return outcome.details_html()

    def files(self, outcome: RunComparison) -> Mapping[str, bytes]:
        return {"report.html": comparison_page(outcome).encode(), "comparison.json": outcome.to_json().encode()}
