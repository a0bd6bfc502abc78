"""The small widgets that all panels are made of."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any

import ipywidgets as widgets
import traitlets

from sacnb.core.workload import DESCRIPTIONS

from ..report import Block, as_html

Choices = dict[str, Any]


class Controls(widgets.VBox):
    """A group of inputs with a meaning of its own."""

    changes = traitlets.Int()  # observe this to follow the group

    def choices(self) -> Choices:
        """What the user has set, as plain values."""
        return values_of(_labelled(self.children))

    def choose(self, choices: Choices) -> None:
        set_values(_labelled(self.children), choices)


def _labelled(parents: Iterable[widgets.Widget]) -> dict[str, widgets.Widget]:
    """An input without a label belongs to the one before it."""
    inputs = {}
    label = ""
    for each, _ in chain.from_iterable(map(_inputs, parents)):
        label = getattr(each, "description", "") or f"{label}'s value"
        inputs[label] = each
    return inputs


def values_of(inputs: Mapping[str, widgets.Widget]) -> Choices:
    return {label: each.value for label, each in inputs.items()}


def set_values(inputs: Mapping[str, widgets.Widget], choices: Choices) -> None:
    for label, each in inputs.items():
        if label in choices:
            with suppress(traitlets.TraitError):  # such as an option that is gone
                each.value = choices[label]


def choices_of(control: widgets.Widget) -> Choices:
    if isinstance(control, Controls):
        return control.choices()
    return values_of(_labelled([control]))


def choose(control: widgets.Widget, choices: Choices) -> None:
    if isinstance(control, Controls):
        control.choose(choices)
    else:
        set_values(_labelled([control]), choices)


def follow(widget: widgets.Widget, on_change: Callable[[], object]) -> None:
    """Call back whenever an input in or under this widget changes."""
    for each, trait in _inputs(widget):
        each.observe(lambda _: on_change(), trait)


def _inputs(widget: widgets.Widget) -> Iterator[tuple[widgets.Widget, str]]:
    if isinstance(widget, Controls):
        yield widget, "changes"
    elif isinstance(widget, widgets.Box):
        for child in widget.children:
            yield from _inputs(child)
    elif isinstance(widget, widgets.ValueWidget) and not isinstance(widget, widgets.HTML | widgets.Label):
        yield widget, "value"


def field(kind: Any, label: str, width: int = 150, **options: Any) -> Any:
    layout = widgets.Layout(width=f"{width}px", max_width="95%", margin="2px 12px 2px 0")
    return kind(description=label, style={"description_width": "auto"}, layout=layout, **options)


def text_field(label: str, width: int, hint: str, value: object = "") -> widgets.Text:
    return field(widgets.Text, label, width, value=str(value or ""), placeholder=hint, continuous_update=False)


def path_in(text: widgets.Text) -> str | None:
    return text.value.strip().strip('"') or None  # Explorer's "Copy as path" adds quotes


def variant_field(label: str, value: str, width: int = 420) -> widgets.Text:
    return field(widgets.Text, label, width, value=value, placeholder="such as jit_script+fork")


def algorithm_field(value: str, **options: Any) -> widgets.Dropdown:
    algorithms = {each.title: each.name for each in DESCRIPTIONS.values()}
    return field(widgets.Dropdown, "algorithm", 135, options=algorithms, value=value, **options)


def button(label: str, action: Callable[[], object], **options: Any) -> widgets.Button:
    layout = widgets.Layout(width="auto", min_width="70px", max_width="98%", flex="none")
    made = widgets.Button(description=label, layout=layout, **options)
    made.on_click(lambda _: action())
    return made


def row(*children: widgets.Widget) -> widgets.HBox:
    return widgets.HBox(children, layout=widgets.Layout(flex_flow="row wrap", align_items="center", flex="none"))


def column(*children: widgets.Widget, **layout: Any) -> widgets.VBox:
    return widgets.VBox(children, layout=widgets.Layout(**layout))


def reveal(widget: widgets.Widget, shown: bool) -> None:
    widget.layout.display = None if shown else "none"


def dim(widget: widgets.Widget, is_out_of_date: bool) -> None:
    (widget.add_class if is_out_of_date else widget.remove_class)("sacnb-out-of-date")


def write(widget: widgets.HTML, *blocks: Block) -> None:
    """Fill a widget with blocks of a report. An empty widget takes no room."""
    widget.value = as_html(blocks)
    reveal(widget, bool(widget.value))
