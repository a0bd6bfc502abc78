"""The base class of panels: controls, Run, Stop and Export buttons, a progress bar and the outcome.

A job is queued and runs on a thread, so no cell blocks the kernel. Clicks, edits and progress reports each make a
new `PanelState`, and only `draw` updates the widgets that show it.
"""

import copy
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from threading import Event, Lock, RLock, Thread
from typing import Any

from IPython.display import display
from ipywidgets import HTML, FloatProgress, Image, VBox, Widget

from sacnb.core.errors import SacnbError, describe
from sacnb.core.files import PathLike
from sacnb.unity.sockets import PRESS_PLAY

from ..export import DPI, exported_files, figures_of, save_files
from ..jobs import Monitor, Progress, StoppedError, Turn, drawing, stop_all
from ..plots import Plots
from ..report import Block, Report, code, download_links, paragraph
from . import button, column, dim, follow, kernel, row, write
from .snapshot import Snapshot
from .state import UNUSABLE, PanelState, Settings, Sheet

Job = Callable[..., Any]  # takes the keyword `monitor`, and returns the outcome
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
.sacnb-panel .sacnb-chip { height: auto; min-height: 28px; line-height: 1.3; white-space: normal; }
.sacnb-panel .sacnb-chip { overflow-wrap: anywhere; }
.sacnb-out-of-date { opacity: 0.45; }
body[data-jp-theme-light="false"] .sacnb-panel .widget-image { filter: invert(0.93) hue-rotate(180deg); }
"""


def _play_prompt(status: str) -> list[Block]:
    """Return a banner and its details if the status asks for Play in the Editor, else []."""
    if PRESS_PLAY not in status:
        return []
    request, _, details = status[status.index(PRESS_PLAY) :].partition(". ")
    return [paragraph(request, "prompt"), paragraph(details)]


class Panel(VBox):
    """A widget that runs a job in the background and shows its outcome.

    A subclass implements `job` and `settings`. The outcome is a `Reported`.
    """

    def __init__(self, *controls: Widget, folder: PathLike = "exports") -> None:
        self.folder = folder
        self.state = PanelState()
        # Events arrive on several threads.
        self._changing = RLock()
        self._exporting = Lock()
        self._monitor = Monitor()
        self._next_drawing = 0.0
        self._snapshot = Snapshot()
        self._partial: Any = None  # the running job's latest partial outcome
        self.remembered = list(controls)  # controls whose values survive a rerun of the cell
        self._idle = Event()
        self._idle.set()
        self.run_button = button("Run", self.press_run, button_style="primary")
        self.stop_button = button("Stop", self.stop, tooltip=STOP_TIP)
        self.export_button = button("Export", lambda: Thread(target=self.export, daemon=True).start())
        self.progress = FloatProgress(max=1, layout={"width": "90px", "flex": "none"})
        self.status = HTML(layout={"flex": "1 1 150px"})
        self.message = HTML()
        self.answer = HTML()
        self.downloads = HTML()
        self.reading = HTML()
        self.footnotes = HTML()
        self.pictures = column()
        self.actions = row(self.run_button, self.stop_button, self.export_button, self.progress, self.status)
        self.run_area = column(self.actions, self.message, self.answer, self.downloads)
        self.findings = column(self.reading)
        self.body = column(*controls, self.run_area, self.findings, self.pictures, self.footnotes)
        style = HTML(f"<style>{STYLE}{self._snapshot.hiding_rule}</style>", layout={"display": "none"})
        super().__init__([style, self._snapshot, self.body], layout={"max_width": "1100px"})
        self.add_class("sacnb-panel")
        follow(self.refresh, *controls)
        follow(kernel.prepare_worker, *controls)
        kernel.prepare_worker()
        kernel.when_replaced(lambda: self._monitor.stop())
        kernel.after_every_cell(self.refresh)  # a cell may have redefined an optimization, or written a file
        self.refresh()

    def use_columns(self, top: Widget, *choices: Widget) -> None:
        """Rearrange the panel into two columns under `top`: the choices, and the buttons with the answer and plots."""
        left = column(*choices, flex="1 1 370px", margin="0 12px 0 0")
        right = column(self.run_area, self.pictures, flex="9 1 400px")
        self.body.children = [top, row(left, right, align_items="flex-start"), self.findings, self.footnotes]

    def settings(self) -> Settings:
        """Return the controls' current settings. An outcome measured with other settings is out of date."""
        return {}

    def job(self) -> Job:
        """Read the controls, and return the function to run on the job's thread."""
        raise NotImplementedError

    def viewed(self, measured: Any) -> Any:
        """Return the outcome as displayed, after applying controls that need no new measurement."""
        return measured

    def figures(self, outcome: Any) -> Plots:
        """Return the outcome's plots, by file name without a suffix."""
        return figures_of(outcome)

    def report(self, outcome: Any) -> Report:
        """Return the text around the figures. The report's `answer` appears directly under Run."""
        return outcome.report()

    @property
    def outcome(self) -> Any:
        """The job's outcome as it is displayed, or None."""
        sheet = self.state.sheet
        return sheet.outcome if sheet and sheet is self.state.shown else None

    @property
    def error(self) -> str | None:
        return self.state.error

    @property
    def running(self) -> bool:
        return self.state.running

    def draw(self, state: PanelState) -> None:
        """Update the widgets to show `state`."""
        sheet = state.shown
        self.run_button.disabled = state.running
        self.stop_button.disabled = not state.running
        self.export_button.disabled = state.running or not sheet or sheet.outcome is None
        self.progress.value = state.progress
        prompt = _play_prompt(state.status)
        write(self.status, paragraph("Waiting for Unity" if prompt else state.status, "quiet"))
        write(self.message, *prompt, paragraph(state.error, "problem"), paragraph(state.mark, "notice"))
        write(self.downloads, *(sheet.downloads if sheet and not state.running else ()))
        write(self.answer, *state.report.answer)
        write(self.reading, *state.report.findings)
        write(self.footnotes, *state.report.details)
        images = sheet.pictures.values() if sheet else ()
        if len(images) != len(self.pictures.children):
            layout = {"width": "100%", "max_width": "1000px", "object_fit": "contain", "flex": "none", "margin": "0"}
            self.pictures.children = [Image(value=image, layout=layout) for image in images]
        for picture, image in zip(self.pictures.children, images, strict=True):
            picture.value = image
        for part in (self.answer, self.downloads, self.reading, self.pictures, self.footnotes):
            dim(part, state.mark)

    def change(self, event: Callable[..., PanelState], *arguments: Any) -> None:
        """Replace the state with `event(state, *arguments)` and redraw. Any thread may call this."""
        with self._changing:
            self.state = event(self.state, *arguments)
            self.draw(self.state)
            self._snapshot.update(self.state)

    def update(self, **fields: Any) -> None:
        """Change some fields of the state, and redraw."""
        self.change(lambda state: replace(state, **fields))

    def _sheet(self, measured: Any, settings: Settings, is_incomplete: bool = False) -> Sheet:
        """Render an outcome's figures and report."""
        with drawing():
            outcome = self.viewed(measured)
            pictures = {name: figure.encoded(dpi=DPI) for name, figure in self.figures(outcome).items()}
            return Sheet(measured, settings, outcome, pictures, self.report(outcome), is_incomplete)

    def _update_view(self) -> None:
        """Render the sheet again until it matches the controls that `viewed` reads."""
        while old := self.state.sheet:
            view = self.viewed(old.measured)
            if view is old.outcome or view == old.outcome:
                return
            self.change(PanelState.redrawn, old, self._sheet(old.measured, old.settings, old.is_incomplete))

    def refresh(self) -> None:
        """Read the controls again, and redraw."""
        try:
            settings = self.settings()
        except SacnbError as error:
            settings = {UNUSABLE: str(error)}
        self.change(PanelState.edited, settings)
        self._update_view()

    def _on_progress(self, progress: Progress) -> None:
        """Update the progress bar, and draw the partial outcome at a limited rate."""
        if self._monitor.stopped:
            return
        self.update(progress=progress.fraction, status=progress.message)
        if progress.partial is None:
            return
        self._partial = progress.partial
        earlier = self.state.earlier
        if progress.partial.is_empty and earlier and not earlier.measured.is_empty:
            return  # an empty outcome must not replace a result, or Stop would lose that result
        if (start := time.monotonic()) < self._next_drawing:
            return
        sheet = self._sheet(copy.deepcopy(progress.partial), self.state.asked)  # the job keeps mutating the original
        self.update(sheet=sheet)
        self._update_view()
        end = time.monotonic()
        self._next_drawing = end + max(REDRAW_SECONDS, TIMING_PER_DRAWING * (end - start))
        time.sleep(BROWSER_SECONDS)

    def _work(self, job: Job, idle: Event) -> None:
        """Wait in the queue, run the job and show its outcome or error. This runs on the job's thread."""
        monitor = self._monitor
        try:
            sheet = None
            with suppress(StoppedError), self._turn:
                outcome = job(monitor=monitor)
                if monitor.stopped:
                    self.update(status="Stopped")  # now, since rendering takes a moment
                shows_partial = self.state.sheet is not self.state.earlier
                has_news = outcome is not None and (shows_partial or not outcome.is_empty)
                if has_news or not monitor.stopped:
                    sheet = self._sheet(outcome, self.state.asked)
            self.change(PanelState.ended, sheet, monitor.stopped)
        except Exception as error:
            self._fail(error)
        finally:
            self._update_view()
            idle.set()

    def _fail(self, error: Exception) -> None:
        """Show the error, and keep the job's partial outcome if there is one."""
        measured = None
        if self.running and self._partial is not None and not self._partial.is_empty:
            with suppress(Exception):  # the error may have come from drawing it
                measured = self._sheet(self._partial, self.state.asked, is_incomplete=True)
        self.change(PanelState.broken, describe(error), measured)

    def start(self, make_job: Callable[[], Job]) -> "Panel":
        """Queue the job that `make_job` returns, unless this panel already has one. Return the panel."""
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
            self._idle = Event()
            self.change(PanelState.started, settings)
            self._partial = None
            self._turn = Turn("another experiment", self._monitor)  # queued here, so jobs run in cell order
            Thread(target=self._work, args=(job, self._idle), daemon=True).start()
        return self

    def run(self) -> "Panel":
        """Queue the panel's job, and return the panel without waiting."""
        return self.start(self.job)

    def press_run(self) -> None:
        """Handle a click on Run. A subclass may ask for confirmation first."""
        self.run()

    def stop(self) -> None:
        """Stop this panel's job, as the Stop button does. Stopping a running job also drops all queued jobs."""
        if self.running:
            if self._turn.is_running:
                stop_all()
            self._monitor.stop()
            self.change(lambda state: replace(state, status="Stopping") if state.running else state)

    def wait(self) -> Any:
        """Wait for the job to end, and return the outcome. An interrupt stops all jobs."""
        try:
            while not self._idle.wait(0.2):
                pass
        except KeyboardInterrupt:
            stop_all()
            self._idle.wait()
            raise
        return self.outcome

    def _ipython_display_(self) -> None:
        kernel.remember(self.remembered)
        bundle = self._repr_mimebundle_() | {"text/plain": f"{type(self).__name__}: run this cell for its controls."}
        display(bundle, raw=True)
        with self._changing:
            self._snapshot.display(self.state)

    def launch(self) -> None:
        """Display the panel and press Run. An unattended run, such as `jupyter execute`, waits for the job."""
        if kernel.is_attended():
            display(self)
            self.press_run()
        else:
            self.display_and_run()

    def display_and_run(self) -> None:
        """Display the panel, run its job and wait, for code that needs the outcome next."""
        display(self)
        self.run().wait()

    def export(self) -> None:
        """Save the displayed outcome, and show a download link per file. An outcome is not saved twice."""
        with self._exporting:
            self.refresh()  # a file may have changed on disk
            sheet = self.state.shown
            try:
                if self.running or not sheet or sheet.outcome is None:
                    raise SacnbError("There is nothing to export until a run has ended.")
                if not (sheet.export_folder and sheet.export_folder.exists()):
                    with drawing():
                        figures = (self.figures if sheet.pictures else figures_of)(sheet.outcome)
                    files = exported_files(sheet.outcome, figures, sheet.pictures)
                    folder = save_files(files, self.folder, sheet.outcome.title)
                    links = [paragraph(f"Saved in {folder}. Download:"), download_links(files)]
                    if script := files.get("repeat.py"):
                        links += [paragraph("This Python repeats the run:"), code(script.decode())]
                    self.change(PanelState.redrawn, sheet, replace(sheet, export_folder=folder, downloads=links))
                self.change(lambda state: state if state.failed else replace(state, error=None))
            except Exception as error:
                self.update(error=describe(error))
