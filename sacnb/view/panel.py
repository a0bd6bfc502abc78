"""The frame of every experiment: controls, Run, Stop and Export, a progress bar, and what came out.

A job runs on a thread, so the controls stay responsive. It draws between timed blocks, on that same thread.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ipywidgets as widgets

from sacnb import markup
from sacnb.errors import SacnbError, describe
from sacnb.files import PathLike
from sacnb.measure.monitor import Monitor, Progress, StoppedError
from sacnb.view.export import figure_files, save_files
from sacnb.view.figure import Plot

Job = Callable[[Monitor], Any]
REDRAW_SECONDS = 2.0
BROWSER_SECONDS = 0.15  # for the browser to paint before timing goes on
_ONE_JOB = threading.Lock()  # two jobs at once would time each other


def button(label: str, action: Callable[[], object], **options: Any) -> widgets.Button:
    made = widgets.Button(
        description=label, layout=widgets.Layout(width="auto", min_width="90px", flex="none"), **options
    )
    made.on_click(lambda _: action())
    return made


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout=widgets.Layout(flex_flow="row wrap", align_items="center"))


class Panel(widgets.VBox):
    """A subclass says what the job is, and how its outcome is drawn, read and exported."""

    name = "experiment"
    children: Sequence[widgets.Widget]

    def __init__(self, *controls: widgets.Widget, folder: PathLike = "exports", run_label: str = "Run") -> None:
        self.folder = folder
        self.outcome: Any = None
        self.error: str | None = None
        self._monitor, self._drawn_at = Monitor(), 0.0
        self._idle = threading.Event()
        self._idle.set()
        self.run_button = button(run_label, self.run, button_style="primary")
        self.stop_button = button("Stop", self.stop, disabled=True)
        self.export_button = button("Export", self.export, disabled=True)
        self.starters = [self.run_button]
        self.progress = widgets.FloatProgress(max=1, layout=widgets.Layout(width="160px"))
        self.status, self.message, self.downloads, self.reading = (widgets.HTML() for _ in range(4))
        self.pictures, self.footnotes = widgets.VBox(), widgets.HTML()
        self.actions = row(self.run_button, self.stop_button, self.export_button, self.progress, self.status)
        parts = [*controls, self.actions, self.message, self.downloads, self.reading, self.pictures, self.footnotes]
        super().__init__(parts, layout=widgets.Layout(max_width="1100px"))

    def job(self) -> Job:
        """Read the controls now, and return the work."""
        raise NotImplementedError

    def figures(self, outcome: Any) -> Mapping[str, Plot]:
        return {}

    def read(self, outcome: Any) -> str:
        """HTML that says what the outcome's own numbers show."""
        return ""

    def details(self, outcome: Any) -> str:
        """HTML that goes under the figures."""
        return ""

    def files(self, outcome: Any) -> Mapping[str, bytes]:
        """What to export beside the figures."""
        return {}

    @property
    def running(self) -> bool:
        return not self._idle.is_set()

    def complain(self, error: BaseException | None) -> None:
        """ipywidgets would swallow an error in a callback, so errors are shown here."""
        self.error = describe(error) if error else None
        self.message.value = markup.styled(markup.paragraph(self.error, "problem")) if error else ""

    def _say(self, text: str) -> None:
        self.status.value = markup.styled(markup.paragraph(text, "quiet"))

    def show(self, outcome: Any) -> None:
        self.outcome = outcome
        images = [figure.encoded() for figure in self.figures(outcome).values()]
        if len(images) != len(self.pictures.children):
            layout = widgets.Layout(width="100%", max_width="1000px", object_fit="contain", flex="none")
            self.pictures.children = [widgets.Image(value=image, layout=layout) for image in images]
        for picture, image in zip(self.pictures.children, images, strict=True):
            picture.value = image
        self.reading.value = markup.styled(self.read(outcome))
        self.footnotes.value = markup.styled(self.details(outcome))
        self.export_button.disabled = self.running
        self._drawn_at = time.monotonic()

    def _on_progress(self, progress: Progress) -> None:
        self.progress.value = progress.fraction
        self._say(progress.message)
        if progress.partial is not None and time.monotonic() > self._drawn_at + REDRAW_SECONDS:
            self.show(progress.partial)
            time.sleep(BROWSER_SECONDS)

    def _lock_buttons(self, running: bool) -> None:
        for starter in self.starters:
            starter.disabled = running
        self.stop_button.disabled = not running
        self.export_button.disabled = running or self.outcome is None

    def _work(self, job: Job) -> None:
        try:
            with suppress(StoppedError):
                outcome = job(self._monitor)
                if self._monitor.stopped:
                    self._say("Stopped")  # at once: the last drawing takes a moment
                if outcome is not None:
                    self.show(outcome)
            self._say("Stopped" if self._monitor.stopped else "Done")
            self.progress.value = self.progress.value if self._monitor.stopped else 1
        except Exception as error:
            self.complain(error)
            self._say("Failed")
        finally:
            self._lock_buttons(False)
            _ONE_JOB.release()
            self._idle.set()

    def start(self, make_job: Callable[[], Job]) -> "Panel":
        try:
            if _ONE_JOB.locked():
                raise SacnbError("Another experiment is running in this notebook. Stop it, or wait for it to end.")
            job = make_job()
        except Exception as error:
            self.complain(error)
            return self
        _ONE_JOB.acquire()
        self._idle.clear()
        self.complain(None)
        self._monitor, self._drawn_at = Monitor(self._on_progress), 0.0
        self.progress.value, self.downloads.value = 0, ""
        self._say("Starting")
        self._lock_buttons(True)
        threading.Thread(target=self._work, args=(job,), daemon=True).start()
        return self

    def run(self) -> "Panel":
        """Start, as the Run button does, and return at once."""
        return self.start(self.job)

    def stop(self) -> None:
        self._monitor.stop()

    def wait(self) -> Any:
        """The outcome, once the job has ended. An interrupt stops the job."""
        try:
            while not self._idle.wait(0.2):
                pass
        except KeyboardInterrupt:
            self.stop()
            self._idle.wait()
            raise
        return self.outcome

    def display_and_run(self) -> None:
        """For notebooks that run from top to bottom: show the panel, run it once and wait."""
        from IPython.display import display

        display(self)
        self.run().wait()

    def export(self) -> None:
        try:
            if _ONE_JOB.locked():
                raise SacnbError("Export after the running experiment has ended: drawing would disturb its timing.")
            files = figure_files(self.figures(self.outcome)) | dict(self.files(self.outcome))
            folder = save_files(files, self.folder, self.name)
        except Exception as error:
            self.complain(error)
            return
        self.complain(None)
        parts = [markup.paragraph(f"Saved in {folder}. Download:"), markup.download_links(files)]
        if "repeat.py" in files:
            parts += [markup.paragraph("This Python repeats the run:"), markup.code(files["repeat.py"].decode())]
        self.downloads.value = markup.styled(*parts)
