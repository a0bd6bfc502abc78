"""Widgets that choose optimizations, variants and the way of timing."""

from collections.abc import Callable, Iterable
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from sacnb import markup
from sacnb.errors import SacnbError
from sacnb.measure.results import Method
from sacnb.measure.runner import labelled
from sacnb.optimizations.base import CATALOGUE, Optimization
from sacnb.optimizations.variants import resolve, variant_name, why_not
from sacnb.view.panel import button, row
from sacnb.view.workload_controls import WorkloadControls, field
from sacnb.workloads.load import load_workload
from sacnb.workloads.workload import Workload

FAMILY_ORDER = ["Recipe", "Your own", "Graphs", "Threads", "Fused", "Less work", "Images"]
NOT_SET = "default"


class _Toggle(widgets.HBox):
    """A checkbox, its value if it takes one, and a line that explains it or says why it is refused."""

    def __init__(self, entry: Optimization, on_change: Callable[[Any], None]) -> None:
        self.entry, self.note = entry, widgets.HTML(layout=widgets.Layout(flex="1 1 0", margin="0"))
        layout = widgets.Layout(width="108px" if entry.option else "172px", flex="none", margin="0", height="22px")
        self.box = widgets.Checkbox(description=entry.name, indent=False, layout=layout)
        self.choice = None
        if entry.option:
            small = widgets.Layout(width="60px", flex="none", margin="0 4px 0 0", height="22px")
            self.choice = widgets.Dropdown(options=entry.option.choices, value=entry.option.default, layout=small)
            self.choice.observe(on_change, "value")
        self.box.observe(on_change, "value")
        parts = [self.box, *([self.choice] if self.choice else []), self.note]
        super().__init__(parts, layout=widgets.Layout(align_items="center", overflow="visible"))

    @property
    def token(self) -> str:
        return f"{self.entry.name}={self.choice.value}" if self.choice else self.entry.name

    def explain(self, refusal: str | None) -> None:
        self.box.disabled = bool(refusal) and not self.box.value
        text = (refusal or self.entry.summary).removeprefix(f"{self.entry.name} ")
        look = "color: #D55E00" if refusal and self.box.value else f"opacity: {0.6 if refusal else 0.85}"
        italic = "italic" if refusal else "normal"
        style = f"line-height: 1.2; padding: 6px 0 2px; font-size: 12px; font-style: {italic}; {look}"
        self.note.value = f'<div style="{style}" title="{escape(self.entry.summary)}">{escape(text)}</div>'


class OptimizationControls(widgets.VBox):
    """One checkbox per optimization in the catalogue. `variant` is what is ticked."""

    def __init__(self, workload: WorkloadControls | Workload | str = "3DBall") -> None:
        self._source = load_workload(workload) if isinstance(workload, str) else workload
        entries = list(CATALOGUE.values())
        self.toggles = {each.name: _Toggle(each, self._refresh) for each in entries if not each.is_setting}
        self.settings = {
            each.name: field(
                widgets.Dropdown, each.name, 195, options=[NOT_SET, *each.option.choices], tooltip=each.summary
            )
            for each in entries
            if each.option and each.is_setting
        }
        self.verdict = widgets.HTML()
        lines: list[list[widgets.Widget]] = [[], []]
        for family in dict.fromkeys(FAMILY_ORDER + [each.entry.family for each in self.toggles.values()]):
            if members := [each for each in self.toggles.values() if each.entry.family == family]:
                heading = widgets.HTML(
                    f'<b style="line-height: 1.6">{escape(family)}</b>', layout=widgets.Layout(margin="3px 0 0 0")
                )
                lines[family in FAMILY_ORDER[4:]] += [heading, *members]
        lines[0] += [
            widgets.HTML("<b>Settings</b>", layout=widgets.Layout(margin="3px 0 0 0")),
            row(*self.settings.values()),
        ]
        columns = [widgets.VBox(own, layout=widgets.Layout(flex="1 1 420px", margin="0 10px 0 0")) for own in lines]
        super().__init__([widgets.HBox(columns, layout=widgets.Layout(flex_flow="row wrap")), self.verdict])
        for setting in self.settings.values():
            setting.observe(self._refresh, "value")
        if isinstance(self._source, WorkloadControls):
            self._source.observe(self._refresh, "changes")
        self._refresh()

    @property
    def variant(self) -> str:
        ticked = sorted(
            (each for each in self.toggles.values() if each.box.value), key=lambda each: each.entry.name != "fast"
        )
        settings = [f"{name}={each.value}" for name, each in self.settings.items() if each.value != NOT_SET]
        return variant_name([each.token for each in ticked] + settings)

    def _refresh(self, change: Any = None) -> None:
        try:
            workload = self._source.workload if isinstance(self._source, WorkloadControls) else self._source
        except SacnbError:
            return  # the workload's own controls say why
        variant, refusal = self.variant, why_not(workload, self.variant)
        for name, toggle in self.toggles.items():
            own = why_not(workload, [variant, toggle.token])
            # While the ticked ones are refused, blame only those that the reason names.
            toggle.explain(
                own if not refusal or name in refusal.replace(":", " ").split() else why_not(workload, toggle.token)
            )
        if refusal:
            self.verdict.value = markup.styled(markup.paragraph(refusal, "problem"))
        else:
            plan = resolve(workload, variant)
            written_out = [f"Here, {variant} is {' + '.join(plan.parts)}."] * ("fast" in variant.split("+"))
            self.verdict.value = markup.styled(
                *(markup.paragraph(note, "quiet") for note in [*written_out, *plan.notes])
            )


class VariantList(widgets.HBox):
    """The variants in a comparison, each with a button that removes it."""

    def __init__(self, names: Iterable[str] = (), on_remove: Callable[[str], None] = lambda name: None) -> None:
        super().__init__(layout=widgets.Layout(flex_flow="row wrap", align_items="center"))
        self.names, self._on_remove = list(labelled(names).values()), on_remove
        self._refresh()

    def add(self, name: str) -> None:
        self.names += [name] * (name not in self.names)
        self._refresh()

    def remove(self, name: str) -> None:
        self.names.remove(name)
        self._refresh()
        self._on_remove(name)

    def _refresh(self) -> None:
        hint = (
            "Compared with the baseline:"
            if self.names
            else "Tick optimizations and press Run to compare them with the baseline."
        )
        removers = [button(f"{name}  ✕", partial(self.remove, name), tooltip=f"Remove {name}") for name in self.names]
        self.children = [widgets.Label(hint), *removers]


class MethodControls(widgets.HBox):
    """`options` are keywords for `sacnb.bench`."""

    def __init__(self, **options: Any) -> None:
        self._fixed, method = options, Method(**options)
        self.fields = {
            "mode": field(
                widgets.Dropdown, "Time", 170, options={"the update": "update", "acting": "act"}, value=method.mode
            ),
            "agents": field(widgets.IntText, "agents", 130, value=method.agents),
            "updates_per_call": field(widgets.IntText, "updates per call", 180, value=method.updates_per_call),
            "rounds": field(
                widgets.IntText, "rounds", 130, value=method.rounds, tooltip="More rounds narrow the interval"
            ),
        }
        super().__init__(list(self.fields.values()), layout=widgets.Layout(flex_flow="row wrap"))
        self.fields["mode"].observe(self._refresh, "value")
        self._refresh()

    def _refresh(self, change: Any = None) -> None:
        for name, mode in (("agents", "act"), ("updates_per_call", "update")):
            self.fields[name].layout.display = None if self.fields["mode"].value == mode else "none"

    @property
    def options(self) -> dict[str, Any]:
        return self._fixed | {name: each.value for name, each in self.fields.items()}
