"""All that a panel shows, as plain values. An event makes a new state, and the panel draws that whole.

The frame of every experiment: controls, Run, Stop and Export, a progress bar, and what came out.

A job waits for its turn and runs on a thread, so no cell holds the kernel. Clicks, edits and the job's reports
each make a new `PanelState`, and `draw` alone touches the widgets that show it.
"""

import copy
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ipywidgets as widgets
from IPython.display import display

from sacnb.core.errors import SacnbError, describe
from sacnb.core.files import PathLike

from ..export import DPI, figure_files, save_files
from ..jobs import Monitor, Progress, StoppedError, Turn, drawing, stop_all
from ..plots import Plot
from ..report import Report, code, download_links, paragraph
from . import kernel
from .fields import button, column, dim, follow, row, write
from .kernel import remember
from .snapshot import Snapshot
from .state import PanelState, Settings, Sheet

Job = Callable[[Monitor], Any]
REDRAW_SECONDS = 2.0
TIMING_PER_DRAWING = 3  # where drawing is slow, it takes at most a quarter of a job's time
BROWSER_SECONDS = 0.15  # for the browser to paint before timing goes on
STOP_TIP = "End this job. If it is the one that is running, those that wait are dropped too."
STYLE = """
.sacnb-panel .widget-html, .sacnb-panel .widget-html-content { min-width: 0; max-width: 100%; }
.sacnb-panel .widget-box { overflow: visible; min-width: 0; }
.sacnb-panel .jupyter-widget-Collapse-contents { padding: 2px 6px; }
.sacnb-panel .jupyter-widget-Collapse-header { padding: 3px 8px; }
.sacnb-panel .widget-checkbox { line-height: 22px; align-items: center; }
.sacnb-out-of-date { opacity: 0.45; }
body[data-jp-theme-light="false"] .sacnb-panel .widget-image { filter: invert(0.93) hue-rotate(180deg); }
"""


class Panel(widgets.VBox):
    """A subclass says what the job is, what decides it, and how its outcome is drawn, read and exported."""

    name = "experiment"  # of the folder that Export makes
    children: Sequence[widgets.Widget]

    def __init__(self, *controls: widgets.Widget, folder: PathLike = "exports") -> None:
        self.folder = folder
        self.state = PanelState()
        # events come on several threads
        self._changing = threading.RLock()
        self._exporting = threading.Lock()
        self._monitor = Monitor()
        self._next_drawing = 0.0
        self._snapshot = Snapshot()
        self._turn: Turn | None = None
        self._partial: Any = None  # the running job's latest report
        self.remembered = list(controls)  # from one run of the cell to the next
        self._idle = threading.Event()
        self._idle.set()
        self.run_button = button("Run", self.press_run, button_style="primary")
        self.stop_button = button("Stop", self.stop, tooltip=STOP_TIP)
        self.export_button = button("Export", lambda: threading.Thread(target=self.export, daemon=True).start())
        self.progress = widgets.FloatProgress(max=1, layout=widgets.Layout(width="90px", flex="none"))
        self.status = widgets.HTML(layout=widgets.Layout(flex="1 1 150px"))
        self.message, self.downloads, self.reading, self.footnotes = (widgets.HTML() for _ in range(4))
        self.answer = widgets.HTML()
        self.pictures = column()
        self.actions = row(self.run_button, self.stop_button, self.export_button, self.progress, self.status)
        style = widgets.HTML(f"<style>{STYLE}{self._snapshot.hiding_rule}</style>", layout={"display": "none"})
        super().__init__(
            [style, self._snapshot.keeper, *self.arranged(*controls)], layout=widgets.Layout(max_width="1100px")
        )
        self.add_class("sacnb-panel")
        for control in controls:
            follow(control, self._on_edit)
        kernel.prepare_worker()
        kernel.when_replaced(lambda: self._monitor.stop())
        kernel.after_every_cell(self.refresh)  # a cell may have redefined an optimization, or written a file
        self.refresh()

    def arranged(self, *controls: widgets.Widget) -> list[widgets.Widget]:
        notices = [self.message, self.answer, self.downloads]
        return [*controls, self.actions, *notices, self.reading, self.pictures, self.footnotes]

    def settings(self) -> Settings:
        """What the controls ask for now. A result is out of date once this differs from what it was measured with."""
        return {}

    def job(self) -> Job:
        """Read the controls now, and return the work."""
        raise NotImplementedError

    def is_empty(self, outcome: Any) -> bool:
        """Whether a stopped job's outcome holds too little to take the place of an earlier one."""
        return not outcome

    def viewed(self, measured: Any) -> Any:
        """The outcome as the controls want it shown, where they can change that without measuring again."""
        return measured

    def figures(self, outcome: Any) -> Mapping[str, Plot]:
        return {}

    def report(self, outcome: Any) -> Report:
        """Return the text around the figures. Its answer stands right under Run."""
        return outcome.report()

    def files(self, outcome: Any) -> Mapping[str, bytes]:
        """What to export beside the figures."""
        return {}

    @property
    def outcome(self) -> Any:
        return sheet.outcome if (sheet := self.state.sheet) else None

    @property
    def error(self) -> str | None:
        return self.state.error

    @property
    def running(self) -> bool:
        return self.state.running

    def draw(self, state: PanelState) -> None:
        sheet = state.sheet
        self.run_button.disabled = state.running
        self.stop_button.disabled = not state.running
        self.export_button.disabled = state.running or not sheet
        self.progress.value = state.progress
        write(self.status, paragraph(state.status, "quiet"))
        notices = {"problem": state.error, "notice": state.mark}
        write(self.message, *(paragraph(text, kind) for kind, text in notices.items()))
        write(self.downloads, *(sheet.downloads if sheet and not state.running else ()))
        self.draw_answer(state)
        write(self.reading, *state.report.findings)
        write(self.footnotes, *state.report.details)
        images = list(sheet.pictures.values()) if sheet else []
        if len(images) != len(self.pictures.children):
            layout = widgets.Layout(width="100%", max_width="1000px", object_fit="contain", flex="none", margin="0")
            self.pictures.children = [widgets.Image(value=image, layout=layout) for image in images]
        for picture, image in zip(self.pictures.children, images, strict=True):
            picture.value = image
        for part in (self.reading, self.pictures, self.footnotes):
            dim(part, bool(state.mark))

    def draw_answer(self, state: PanelState) -> None:
        write(self.answer, *state.report.answer)
        dim(self.answer, bool(state.mark))

    def change(self, event: Callable[[PanelState], PanelState]) -> None:
        with self._changing:
            self.state = event(self.state)
            self.draw(self.state)
            self._snapshot.update(self.state)

    def complain(self, error: BaseException | None) -> None:
        """ipywidgets would swallow an error in a callback, so errors are shown here."""
        self.change(lambda state: replace(state, error=describe(error) if error else None))

    def _sheet(self, measured: Any, settings: Settings) -> Sheet:
        with drawing():
            outcome = self.viewed(measured)
            pictures = {name: figure.encoded(dpi=DPI) for name, figure in self.figures(outcome).items()}
            return Sheet(measured, settings, outcome, pictures, self.report(outcome))

    def _update_view(self) -> None:
        while old := self.state.sheet:
            view = self.viewed(old.measured)
            if view is old.outcome or view == old.outcome:
                return
            new = self._sheet(old.measured, old.settings)
            self.change(lambda state, old=old, new=new: state.redrawn(old, new))  # type: ignore[misc]

    def show(self, outcome: Any) -> None:
        """Show an outcome from elsewhere, such as a loaded one. The controls did not make it, and the mark says so."""
        sheet = self._sheet(outcome, {})
        self.change(lambda state: replace(state, sheet=sheet))

    def refresh(self) -> None:
        """Read the controls again."""
        try:
            settings = self.settings()
        except SacnbError as error:
            settings = {"a value that cannot be used": str(error)}
        self.change(lambda state: state.edited(settings))
        self._update_view()

    def _on_edit(self) -> None:
        self.refresh()
        kernel.prepare_worker()

    def _may_show(self, outcome: Any) -> bool:
        """A job's first sketch does not take the place of an earlier result, which a stop would then cost."""
        earlier = self.state.earlier
        return not self.is_empty(outcome) or not earlier or self.is_empty(earlier.measured)

    def _on_progress(self, progress: Progress) -> None:
        if self._monitor.stopped:
            return
        self.change(lambda state: replace(state, progress=progress.fraction, status=progress.message))
        if progress.partial is None:
            return
        self._partial = progress.partial
        if (start := time.monotonic()) < self._next_drawing or not self._may_show(progress.partial):
            return
        sheet = self._sheet(copy.deepcopy(progress.partial), self.state.asked)  # the job goes on changing its own
        self.change(lambda state: replace(state, sheet=sheet))
        self._update_view()
        end = time.monotonic()
        self._next_drawing = end + max(REDRAW_SECONDS, TIMING_PER_DRAWING * (end - start))
        time.sleep(BROWSER_SECONDS)

    def _final_sheet(self, outcome: Any) -> Sheet | None:
        if self._monitor.stopped:
            self.change(lambda state: replace(state, status="Stopped"))  # at once: the last drawing takes a moment
            shows_a_sketch = self.state.sheet is not self.state.earlier
            if outcome is None or (self.is_empty(outcome) and not shows_a_sketch):
                return None
        return self._sheet(outcome, self.state.asked)

    def _work(self, job: Job, turn: Turn, idle: threading.Event) -> None:
        try:
            sheet = None
            with suppress(StoppedError), turn:
                sheet = self._final_sheet(job(turn.monitor))
            self.change(lambda state: state.ended(sheet, turn.monitor.stopped))
        except Exception as error:
            self._fail(error)
        finally:
            self._update_view()
            idle.set()

    def _fail(self, error: Exception) -> None:
        measured = None
        if self.running and self._partial is not None and not self.is_empty(self._partial):
            with suppress(Exception):  # the error may have come from drawing it
                measured = self._sheet(self._partial, self.state.asked)
        self.change(lambda state: state.broken(describe(error), measured))

    def start(self, make_job: Callable[[], Job]) -> "Panel":
        with self._changing:
            if self.running:  # such as the second click of a double click
                return self
            try:
                job = make_job()
                settings = self.settings()
            except Exception as error:
                self._fail(error)
                return self
            self._monitor = Monitor(self._on_progress)
            self._next_drawing = 0.0
            self._idle = threading.Event()
            self.change(lambda state: state.edited(settings).started())
            self._partial = None
            self._turn = Turn("another experiment", self._monitor)  # here, so that jobs run in the order of their cells
            threading.Thread(target=self._work, args=(job, self._turn, self._idle), daemon=True).start()
        return self

    def run(self) -> "Panel":
        """Start, and return at once."""
        return self.start(self.job)

    def press_run(self) -> None:
        self.run()

    def stop(self) -> None:
        """As the Stop button: a waiting job leaves the queue, and a running one takes those that wait with it."""
        if self.running and self._turn:
            if self._turn.is_running:
                stop_all()
            self._monitor.stop()
            self.change(lambda state: replace(state, status="Stopping") if state.running else state)

    def wait(self) -> Any:
        """The outcome, once the job has ended. An interrupt stops the job."""
        try:
            while not self._idle.wait(0.2):
                pass
        except KeyboardInterrupt:
            stop_all()
            self._idle.wait()
            raise
        return self.outcome

    def _ipython_display_(self) -> None:
        remember(self.remembered)
        bundle = self._repr_mimebundle_() | {"text/plain": f"{type(self).__name__}: run this cell for its controls."}
        display(bundle, raw=True)
        with self._changing:
            self._snapshot.display(self.state)

    def launch(self) -> None:
        """Show the panel, queue its job and return. With nobody there, as under `jupyter execute`, it waits."""
        display(self)
        self.run()
        if not kernel.is_attended():
            self.wait()

    def display_and_run(self) -> None:
        """Show the panel, run it once and wait, for a program that needs the outcome in its next line."""
        display(self)
        self.run().wait()

    def _exported(self, sheet: Sheet) -> Sheet:
        with drawing():
            figures = self.figures(sheet.outcome)
        files = figure_files(figures, sheet.pictures)
        with drawing():
            files |= self.files(sheet.outcome)
        folder = save_files(files, self.folder, self.export_name(sheet.outcome))
        parts = [paragraph(f"Saved in {folder}. Download:"), download_links(files)]
        if "repeat.py" in files:
            parts += [paragraph("This Python repeats the run:"), code(files["repeat.py"].decode())]
        return replace(sheet, export_folder=folder, downloads=parts)

    def export_name(self, outcome: Any) -> str:
        return self.name

    def export(self) -> None:
        """Save what is on screen, and offer each file as a link. What has been exported is not saved twice."""
        with self._exporting:
            sheet = self.state.sheet
            try:
                if self.running or not sheet:
                    raise SacnbError("There is nothing to export until a run has ended.")
                if not (sheet.export_folder and sheet.export_folder.exists()):
                    exported = self._exported(sheet)
                    self.change(lambda state: state.redrawn(sheet, exported))
                self.change(lambda state: state if state.failed else replace(state, error=None))
            except Exception as error:
                self.complain(error)
