"""All that a panel shows, as plain values. An event makes a new state, and the panel draws that whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..report import Block, Report

# What decides a measurement. The keys are phrases for the user, such as "the workload".
Settings = Mapping[str, object]


@dataclass(frozen=True, eq=False)
class Sheet:
    """One outcome with everything made from it, so that no part can outlive the others."""

    measured: Any
    settings: Settings  # those that it was measured with
    outcome: Any  # the measured one as it is shown: less removed variants, and against the chosen reference
    pictures: Mapping[str, bytes]
    report: Report
    export_folder: Path | None = None
    downloads: Sequence[Block] = ()


@dataclass(frozen=True)
class PanelState:
    settings: Settings = field(default_factory=dict)  # of the controls now
    asked: Settings = field(default_factory=dict)  # of the latest job
    running: bool = False  # or waiting for its turn
    status: str = ""
    progress: float = 0
    sheet: Sheet | None = None
    earlier: Sheet | None = None  # the sheet from before the running job
    error: str | None = None
    failed: bool = False  # the latest job
    cut_short: Sheet | None = None  # what a job had measured when it failed

    @property
    def report(self) -> Report:
        return self.sheet.report if self.sheet else Report()

    @property
    def differences(self) -> list[str]:
        if not self.sheet:
            return []
        measured = self.sheet.settings
        return [name for name, value in self.settings.items() if name not in measured or measured[name] != value]

    @property
    def mark(self) -> str:
        """Why the sheet is not the answer to what the controls ask, if it is not."""
        if not self.sheet:
            return ""
        if self.differences:
            return f"Out of date. The controls differ from what was measured: {', '.join(self.differences)}."
        if self.sheet is self.cut_short:
            return "Incomplete. The run failed, and these figures are what it had measured by then."
        if self.failed:
            return "Out of date. The last run failed, and these figures are from an earlier one."
        return "These figures are from the previous run." if self.running and self.sheet is self.earlier else ""

    def edited(self, settings: Settings) -> "PanelState":
        if settings == self.settings:
            return self
        return replace(self, settings=settings, error=None, failed=False)

    def started(self) -> "PanelState":
        blank = replace(self, progress=0, error=None, failed=False)
        return replace(blank, asked=self.settings, running=True, status="Starting", earlier=self.sheet)

    def redrawn(self, old: Sheet, new: Sheet) -> "PanelState":
        """With another view of the same outcome, wherever that outcome still is."""
        sheet, earlier, cut_short = (
            new if each is old else each for each in (self.sheet, self.earlier, self.cut_short)
        )
        return replace(self, sheet=sheet, earlier=earlier, cut_short=cut_short)

    def ended(self, sheet: Sheet | None, stopped: bool) -> "PanelState":
        """Without a sheet, the job was stopped before it had more to show than what is on screen."""
        status, progress = ("Stopped", self.progress) if stopped else ("Done", 1)
        return replace(self, running=False, status=status, progress=progress, sheet=sheet or self.sheet, earlier=None)

    def broken(self, error: str, measured: Sheet | None = None) -> "PanelState":
        """`measured` is what the job had by then, if that is worth keeping."""
        sheet = measured or (self.earlier if self.running else self.sheet)
        cut_short = measured or self.cut_short
        return PanelState(self.settings, status="Failed", sheet=sheet, error=error, failed=True, cut_short=cut_short)
