"""Widgets that choose optimizations and variants."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from html import escape

from ipywidgets import HTML, Accordion, Checkbox, Dropdown, HBox, Label, Widget

from sacnb.core.errors import SacnbError
from sacnb.core.workload import Workload
from sacnb.optimizations.catalogue import CATALOGUE, Entry, Option
from sacnb.optimizations.variants import Variant, check_variant, own_optimizations, parts_of, variant_name, why_not

from ..readers.load import load_workload
from ..report import paragraph
from ..timing.bench import labelled
from ..timing.own_code import fingerprint
from . import Choices, Controls, button, column, field, follow, row, write
from .state import CODE, Settings
from .workload_controls import WorkloadChoice, WorkloadControls

LEADING = ["jit_trace", "jit_script", "fork", "forward_threads", "backward_threads", "branch_threads"]
# A note has room for three lines, whatever it says, so that no checkbox moves when another is ticked.
NOTE_BOX = "height: 40px; display: flex; align-items: center"
NOTE_STYLE = (
    "font-size: 11px; line-height: 12px; overflow: hidden; "
    "display: -webkit-box; -webkit-box-orient: vertical; -webkit-line-clamp: 3"
)
NOT_SET = "default"
DOUBLE_CLICK_SECONDS = 0.5


def code_settings(*variants: str) -> Settings:
    """Return a settings entry for each user-defined optimization in the variants. It changes when the code does."""
    return {CODE + entry.name: fingerprint([entry]) for variant in variants for entry in own_optimizations(variant)}


def variant_settings(*variants: str) -> Settings:
    """Return a settings entry for each variant, and those for their code."""
    return {f"the variant {variant_name(variant)}": True for variant in variants} | code_settings(*variants)


def _refusal(workload: Workload | None, variant: Variant) -> str | None:
    """Return why the variant is refused, or None. Without a workload, check only the variant itself."""
    if workload:
        return why_not(workload, variant)
    try:
        check_variant(variant)
    except SacnbError as error:
        return str(error)
    return None


def _menu(option: Option, layout: dict[str, str]) -> Dropdown:
    if option.labels:
        return Dropdown(
            options=list(zip(option.labels, option.choices, strict=True)), layout=layout | {"width": "118px"}
        )
    return Dropdown(options=option.choices, value=option.default, layout=layout | {"width": "64px"})


class _Toggle(HBox):
    """One optimization's checkbox, its value menu if it takes a value, and its summary or refusal."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.note = HTML(layout={"flex": "1 1 0", "margin": "0"})
        compact = {"flex": "none", "margin": "0", "height": "22px"}
        self.box = Checkbox(
            description=entry.name, indent=False, layout=compact | {"width": "auto", "min_width": "95px"}
        )
        self.choice = entry.option and _menu(entry.option, compact)
        name = row(*filter(None, [self.box, self.choice]), flex_flow="row", min_width="165px", margin="0 6px 0 0")
        super().__init__([name, self.note], layout={"align_items": "center", "flex": "none"})

    @property
    def token(self) -> str:
        """The optimization as written in a variant's name: `name` or `name=value`."""
        return f"{self.entry.name}={self.choice.value}" if self.choice else self.entry.name

    def explain(self, refusal: str | None) -> None:
        """Show the refusal, or else the summary. A refused checkbox is disabled unless it is ticked."""
        self.box.disabled = bool(refusal) and not self.box.value
        text = (refusal or self.entry.summary).removeprefix(f"{self.entry.name} ")
        look = "opacity: 0.85"
        if refusal:
            look = "font-style: italic; " + ("color: #D55E00" if self.box.value else "opacity: 0.6")
        note = f'<div style="{NOTE_STYLE}; {look}" title="{escape(text)}">{escape(text)}</div>'
        self.note.value = f'<div style="{NOTE_BOX}">{note}</div>'


class OptimizationControls(Controls):
    """Checkboxes and menus for the optimizations in the catalogue. `variant` names the current selection.

    Args:
        workload: A preset's name, a `Workload` or `WorkloadControls`. Optimizations that it refuses are disabled.
            With None, as for a build that has not started, only conflicts between optimizations are refused.

    Example:
        controls = sacnb.OptimizationControls("3DBall")
        controls.toggles["fast"].box.value = True
        print(controls.variant)
    """

    def __init__(self, workload: WorkloadChoice | None = "3DBall") -> None:
        self._source = load_workload(workload) if isinstance(workload, str) else workload
        entries = CATALOGUE.values()
        self.toggles = {entry.name: _Toggle(entry) for entry in entries if not entry.is_setting}
        self.settings = {
            entry.name: field(
                Dropdown, entry.name, 220, options=[NOT_SET, *entry.option.choices], tooltip=entry.summary
            )
            for entry in entries
            if entry.option and entry.is_setting
        }
        leading = ["fast", *(name for name in self.toggles if not CATALOGUE[name].is_built_in), *LEADING]
        self._families: dict[str, list[Widget]] = {}
        for name, toggle in self.toggles.items():
            if name not in leading:
                self._families.setdefault(toggle.entry.family, []).append(toggle)
        self._families["Settings"] = list(self.settings.values())
        self.folds = Accordion([column(*members) for members in self._families.values()])
        self.verdict = HTML()
        super().__init__([*(self.toggles[name] for name in leading), self.folds, self.verdict])
        follow(self._refresh, *self.children)
        if isinstance(self._source, WorkloadControls):
            follow(self._refresh, self._source)
        self._refresh()

    @property
    def variant(self) -> str:
        """The name of the variant that the ticked checkboxes and chosen settings make."""
        ticked = [toggle.token for toggle in self.toggles.values() if toggle.box.value]
        ticked.sort(key=lambda token: token != "fast")
        settings = [f"{name}={menu.value}" for name, menu in self.settings.items() if menu.value != NOT_SET]
        return variant_name(ticked + settings)

    def use(self, workload: Workload | None) -> None:
        """Check the optimizations against another workload, or against none."""
        self._source = workload
        self._refresh()

    def clear(self) -> None:
        """Untick every checkbox, and reset every setting."""
        for toggle in self.toggles.values():
            toggle.box.value = False
        for setting in self.settings.values():
            setting.value = NOT_SET

    def _title(self, family: str) -> str:
        """Return a family's accordion title, with the number of its optimizations that are on."""
        members = self._families[family]
        chosen = sum(member.box.value if isinstance(member, _Toggle) else member.value != NOT_SET for member in members)
        return f"{family} ({chosen} on)" if chosen else family

    def _explain(self) -> None:
        """Update every checkbox's note, and the line about the whole variant."""
        try:
            workload = self._source.workload if isinstance(self._source, WorkloadControls) else self._source
        except SacnbError:
            return  # the workload controls show the error
        variant = self.variant
        refusal = _refusal(workload, variant)
        for name, toggle in self.toggles.items():
            # If the whole variant is refused, blame only the optimizations that the refusal names.
            blamed = not refusal or name in refusal.replace(":", " ").split()
            toggle.explain(_refusal(workload, [variant, toggle.token] if blamed else toggle.token))
        contents = ""
        if workload and not refusal and self.toggles["fast"].box.value:
            contents = f"Here, {variant} is {' + '.join(parts_of(workload, variant))}."
        write(self.verdict, paragraph(refusal, "problem"), paragraph(contents, "quiet"))

    def _refresh(self) -> None:
        self.folds.titles = tuple(map(self._title, self._families))
        self._explain()
        self.changes += 1


class VariantList(Controls):
    """The variants in a comparison, each with a button that removes it."""

    def __init__(self, names: Iterable[str], on_remove: Callable[[str], None]) -> None:
        super().__init__(layout={"flex_flow": "row wrap", "align_items": "center", "flex": "0 1 auto"})
        self._on_remove = on_remove
        self.removed: set[str] = set()  # names that were removed and not added again
        self._label = Label()
        self._list(labelled(names).values())

    @property
    def names(self) -> list[str]:
        return list(self._chips)

    def _list(self, names: Iterable[str]) -> None:
        self._chips = {
            name: button(f"{name}  ✕", partial(self.remove, name), tooltip=f"Remove {name}") for name in names
        }
        for chip in self._chips.values():
            chip.add_class("sacnb-chip")
        self._arrange()
        self.changes += 1

    def _arrange(self) -> None:
        self._label.value = "In the comparison:" if self._chips else "Nothing is in the comparison yet."
        self.children = [self._label, *self._chips.values()]

    def add(self, name: str) -> None:
        if name not in self._chips:
            self.removed = self.removed - {name}
            self._list([*self._chips, name])

    def remove(self, name: str) -> None:
        if chip := self._chips.pop(name, None):
            self.removed = self.removed | {name}
            # Leave a gap for a moment, so that a double click does not remove the next variant too.
            chip.layout.visibility = "hidden"
            threading.Timer(DOUBLE_CLICK_SECONDS, self._arrange).start()
            self._on_remove(name)
            self.changes += 1

    def choices(self) -> Choices:
        return {"variants": self.names}

    def choose(self, choices: Choices) -> None:
        with suppress(SacnbError, TypeError, KeyError):  # a saved variant may no longer be defined
            self._list(labelled(choices["variants"]).values())
