"""A plain copy of what a panel shows, for the saved notebook: widgets need a kernel, and GitHub has none."""

import io
import uuid
from collections.abc import Iterable
from typing import Any

from IPython.display import DisplayHandle
from PIL import Image

from sacnb import markup
from sacnb.view.panels.state import PanelState


def _stacked(pictures: Iterable[bytes]) -> bytes:
    images = [Image.open(io.BytesIO(picture)) for picture in pictures]
    page = Image.new("RGB", (max(each.width for each in images), sum(each.height for each in images)), "white")
    top = 0
    for image in images:
        page.paste(image, (0, top))
        top += image.height
    page.reduce(2).save(content := io.BytesIO(), "png")
    return content.getvalue()


class Snapshot:
    def __init__(self) -> None:
        self._name = f"sacnb-saved-{uuid.uuid4().hex}"
        self._handle = DisplayHandle(self._name)
        self._displayed = False
        self._shows: object = None

    @property
    def hiding_rule(self) -> str:
        """CSS for the live panel to carry: the copy then shows only where the panel cannot."""
        return f".{self._name}, .jp-OutputArea-child:has(.{self._name}) {{ display: none !important; }}"

    def _bundle(self, state: PanelState) -> dict[str, Any]:
        notices = [text for text in (state.error, state.mark) if text]
        parts = [markup.paragraph(text, "problem") for text in notices]
        bundle: dict[str, Any] = {"text/plain": " ".join(notices)}
        if sheet := state.sheet:
            pictures = [markup.picture(name, png) for name, png in sheet.pictures.items()]
            parts += [sheet.reading, *pictures, sheet.details]
            if pictures:  # for viewers that take no HTML
                bundle["image/png"] = _stacked(sheet.pictures.values())
        else:
            parts.append(markup.paragraph("Nothing was measured when this notebook was saved.", "quiet"))
        return bundle | {"text/html": f'<div class="{self._name}">{markup.styled(*parts)}</div>'}

    def display(self, state: PanelState) -> None:
        self._handle.display(self._bundle(state), raw=True)
        self._displayed = True

    def update(self, state: PanelState) -> None:
        shows = state.sheet and state.sheet.pictures, state.sheet and state.sheet.reading, state.mark, state.error
        if self._displayed and not state.running and shows != self._shows:
            self._shows = shows
            self._handle.update(self._bundle(state), raw=True)
