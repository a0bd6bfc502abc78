"""A panel's state, as immutable values with no widgets. Each event makes a new state, which the panel draws."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..report import Block, Report

# The inputs that determine a measurement. The keys are phrases for the user, such as "the workload".
Settings = dict[str, object]
SUBJECT = "the run"  # a sheet is hidden, and not only dimmed, while this setting differs
UNUSABLE = "unusable"  # the only setting while a control has a bad value: the error that names the value
CODE = "the code of "  # the start of the settings that identify the user's optimizations


@dataclass(frozen=True, eq=False)
class Sheet:
    """An outcome with its rendered figures, report and exports, so that all are replaced together."""

    measured: Any
    settings: Settings  # at the time of the measurement
    outcome: Any  # `measured` as displayed: without removed variants, and against the chosen reference
    pictures: Mapping[str, bytes]
    report: Report
    is_incomplete: bool = False  # the job failed, and this is what it had measured by then
    export_folder: Path | None = None
    downloads: Sequence[Block] = ()


@dataclass(frozen=True)
class PanelState:
    """Everything that a panel shows. The methods return the state after an event."""

    settings: Settings = field(default_factory=dict)  # the controls' current settings
    asked: Settings = field(default_factory=dict)  # the latest job's settings
    running: bool = False  # also true while the job is queued
    status: str = ""
    progress: float = 0
    sheet: Sheet | None = None
    earlier: Sheet | None = None  # the sheet from before the running job
    error: str | None = None
    failed: bool = False  # whether the latest job failed
    is_earlier: bool = False  # whether a job has ended since the sheet's, with nothing to show
    of_files: Sheet | None = None  # what the chosen run's files tell without a job

    @property
    def shown(self) -> Sheet | None:
        """The sheet for the screen, the export and the saved notebook: the job's, unless that is of another run."""
        if self.of_files and (not self.sheet or self.sheet.settings[SUBJECT] != self.of_files.settings[SUBJECT]):
            return self.of_files
        return self.sheet

    @property
    def report(self) -> Report:
        return self.shown.report if self.shown else Report()

    @property
    def differences(self) -> list[str]:
        """The names of the settings that have changed since the sheet was measured."""
        if not self.sheet:
            return []
        measured = self.sheet.settings
        changed = [name for name, value in self.settings.items() if name in measured and measured[name] != value]
        added = [name for name in self.settings if name not in measured and not name.startswith(CODE)]
        return changed + added

    @property
    def mark(self) -> str:
        """A notice that the sheet is out of date or incomplete, or "" if it is current."""
        if not self.sheet or self.sheet is not self.shown:
            return ""
        if UNUSABLE in self.settings:
            return f"Out of date. A control has a value that cannot be used: {self.settings[UNUSABLE]}"
        if self.differences:
            return f"Out of date. This has changed since the measurement: {', '.join(self.differences)}."
        if self.sheet.is_incomplete:
            return "Incomplete. The run failed, and these figures are what it had measured by then."
        if self.failed:
            return "Out of date. The last run failed, and these figures are from an earlier one."
        if self.is_earlier:
            return "Out of date. The last run measured nothing, and these figures are from an earlier one."
        return "These figures are from the previous run." if self.running and self.sheet is self.earlier else ""

    def edited(self, settings: Settings) -> "PanelState":
        if settings == self.settings:
            return self
        return replace(self, settings=settings, error=None, failed=False)

    def started(self, settings: Settings) -> "PanelState":
        return PanelState(
            settings,
            asked=settings,
            running=True,
            status="Starting",
            sheet=self.sheet,
            earlier=self.sheet,
            of_files=self.of_files,
        )

    def redrawn(self, old: Sheet, new: Sheet) -> "PanelState":
        """Return the state with `old` replaced by `new`, another view of the same outcome."""
        changes: Any = {name: new for name, value in vars(self).items() if value is old}
        return replace(self, **changes)

    def ended(self, sheet: Sheet | None, stopped: bool) -> "PanelState":
        """Return the state after a job ends. `sheet` is None if the job was stopped with nothing new to show."""
        status, progress = ("Stopped", self.progress) if stopped else ("Done", 1)
        if not stopped and sheet and getattr(sheet.measured, "exit_code", None):
            status = "Failed"
        sheet = sheet or self.sheet
        is_earlier = sheet is self.earlier
        return replace(
            self, running=False, status=status, progress=progress, sheet=sheet, earlier=None, is_earlier=is_earlier
        )

    def broken(self, error: str, measured: Sheet | None) -> "PanelState":
        """Return the state after a job fails. `measured` is its partial outcome, if that is worth keeping."""
        sheet = measured or (self.earlier if self.running else self.sheet)
        return PanelState(
            self.settings,
            status="Failed",
            sheet=sheet,
            error=error,
            failed=True,
            is_earlier=not measured if self.running else self.is_earlier,
            of_files=self.of_files,
        )

    def loaded(self, sheet: Sheet) -> "PanelState":
        """Return the state that shows a saved outcome, which no job made."""
        return PanelState(self.settings, sheet=sheet, of_files=self.of_files)
