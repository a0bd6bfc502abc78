"""Notebook panels. This module has the small widgets that all share, and helpers that read, set and observe inputs."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ipywidgets import HTML, Box, Button, Checkbox, Dropdown, HBox, IntText, Label, Text, ValueWidget, VBox, Widget
from traitlets import Int, TraitError

from sacnb.core.aliases import NamedValues
from sacnb.core.description import DESCRIPTIONS
from sacnb.core.interrupts import Callback

from ..report import Block, as_html

Choices = NamedValues


class Controls(VBox):
    """A group of inputs that is observed, saved and restored as one."""

    changes = Int()  # incremented on every change in the group

    def choices(self) -> Choices:
        """Return the inputs' values by label, as plain data."""
        return values_of(_labelled(self.children))

    def choose(self, choices: Choices) -> None:
        """Restore the values that `choices` returned."""
        set_values(_labelled(self.children), choices)

    def restore(self, chosen: Choices, edited: Choices) -> None:
        """Restore the user's choices, except for those values that have been `edited` in the cell since."""
        self.choose(chosen | edited)


def _labelled(parents: Iterable[Widget]) -> dict[str, Widget]:
    """Return the inputs under these widgets, by label. An unlabelled input is named after the previous input."""
    inputs = {}
    label = ""
    for widget in _inputs(parents):
        label = getattr(widget, "description", "") or f"{label}'s value"
        inputs[label] = widget
    return inputs


def values_of(inputs: Mapping[str, Widget]) -> Choices:
    return {label: widget.value for label, widget in inputs.items()}


def set_values(inputs: Mapping[str, Widget], choices: Choices) -> None:
    """Set the inputs by label, and skip values that an input rejects."""
    for label, widget in inputs.items():
        if label in choices:
            with suppress(TraitError):  # a saved option may no longer exist
                widget.value = choices[label]


def follow(on_change: Callback, *widgets: Widget) -> None:
    """Call `on_change` whenever one of these widgets, or an input under one, changes."""
    for source in _inputs(widgets):
        source.observe(lambda _: on_change(), ["value", "changes"])


def _inputs(widgets: Iterable[Widget]) -> Iterator[Widget]:
    """Yield every input among or under these widgets. A `Controls` group counts as one input."""
    for widget in widgets:
        if isinstance(widget, Controls | ValueWidget) and not isinstance(widget, HTML | Label):
            yield widget
        elif isinstance(widget, Box):
            yield from _inputs(widget.children)


def field(kind: Any, label: str, width: int, **options: Any) -> Any:
    """Return a labelled input of widget class `kind`, `width` pixels wide."""
    layout = {"width": f"{width}px", "max_width": "95%", "margin": "2px 12px 2px 0"}
    return kind(description=label, style={"description_width": "auto"}, layout=layout, **options)


def number_field(label: str, value: int = 0, **options: Any) -> IntText:
    return field(IntText, label, 85 + 7 * len(label), value=value, **options)


def checkbox(label: str, value: bool = False) -> Checkbox:
    return field(Checkbox, label, 45 + 7 * len(label), value=value, indent=False)


def text_field(label: str, width: int, hint: str, value: object = "") -> Text:
    """Return a text input that updates on Enter or loss of focus, not on every key."""
    return field(Text, label, width, value=str(value or ""), placeholder=hint, continuous_update=False)


def path_in(text: Text) -> str | None:
    """Return the input's text without surrounding spaces and quotes, or None if it is empty."""
    return text.value.strip().strip('"') or None  # Explorer's "Copy as path" adds quotes


def variant_field(value: str, width: int = 420, label: str = "variant") -> Text:
    return field(Text, label, width, value=value, placeholder="such as jit_script+fork")


def algorithm_field(value: str, **options: Any) -> Dropdown:
    algorithms = {algorithm.title: algorithm.name for algorithm in DESCRIPTIONS.values()}
    return field(Dropdown, "algorithm", 135, options=algorithms, value=value, **options)


def button(label: str, action: Callback, **options: Any) -> Button:
    layout = {"width": "auto", "min_width": "70px", "max_width": "98%", "flex": "none"}
    widget = Button(description=label, layout=layout, **options)
    widget.on_click(lambda _: action())
    return widget


def row(*children: Widget, **layout: Any) -> HBox:
    return HBox(children, layout={"flex_flow": "row wrap", "align_items": "center", "flex": "none"} | layout)


def column(*children: Widget, **layout: Any) -> VBox:
    return VBox(children, layout=layout)


def reveal(widget: Widget, shown: object) -> None:
    """Show a widget if `shown` is true, else hide the widget."""
    widget.layout.display = None if shown else "none"


def dim(widget: Widget, mark: str) -> None:
    """Fade a widget while there is a `mark`: the notice that its content is out of date."""
    (widget.add_class if mark else widget.remove_class)("sacnb-out-of-date")


def write(widget: HTML, *blocks: Block) -> None:
    """Fill an HTML widget with report blocks, and hide the widget if it is empty."""
    widget.value = as_html(blocks)
    reveal(widget, widget.value)
