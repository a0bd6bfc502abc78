"""The small widgets that all panels are made of."""

from collections.abc import Callable, Iterator
from typing import Any

import ipywidgets as widgets
import traitlets

from sacnb import markup


class Controls(widgets.VBox):
    """A group of inputs with a meaning of its own."""

    changes = traitlets.Int()  # observe this to follow the group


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


def write(widget: widgets.HTML, *parts: str) -> None:
    """Fill a widget with pieces of HTML. An empty one takes no room."""
    widget.value = markup.styled(*parts) if any(parts) else ""
    reveal(widget, any(parts))
