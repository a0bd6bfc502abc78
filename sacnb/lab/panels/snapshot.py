"""A static copy of a panel's output for the saved notebook. Widgets need a kernel, and GitHub has none."""

import base64
import io
import uuid
from collections.abc import Iterable

import numpy as np
from anywidget import AnyWidget
from IPython.display import DisplayHandle, display
from PIL import Image
from traitlets import Dict, Unicode

from sacnb.core.aliases import NamedValues

from ..report import as_html, paragraph, picture
from .state import PanelState

# After a page reload, display updates no longer reach their output, so this script finds the copy by its class name.
KEEPER_SCRIPT = """
function initialize({ model }) {
  function write() {
    const data = model.get("bundle");
    for (const cell of model.widget_manager.context?.model.cells ?? []) {
      for (let index = 0; index < (cell.outputs?.length ?? 0); index++) {
        const html = String(cell.outputs.get(index).data["text/html"]);
        if (html.startsWith(model.get("opening")) && data["text/html"] && html !== data["text/html"]) {
          cell.outputs.set(index, { output_type: "display_data", data, metadata: {} });
        }
      }
    }
  }
  model.on("change:bundle", write);
  write();
}

export default { initialize, render() {} };
"""
# Where the panel cannot load, JupyterLab leaves a line that says "Loading widget..." above the copy.
DEAD_PANEL_RULE = (
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child [class^=sacnb-saved]):not(:has(.sacnb-panel)) { display: none; }"
)


def _stacked(pictures: Iterable[bytes]) -> str:
    """Stack pictures of one width at half size, and return the PNG in base64."""
    pixels = np.vstack([np.array(Image.open(io.BytesIO(picture)).convert("RGB")) for picture in pictures])
    Image.fromarray(pixels).reduce(2).save(content := io.BytesIO(), "png")
    return base64.b64encode(content.getvalue()).decode()


class Snapshot(AnyWidget):
    """A cell output that mirrors a panel as static HTML and PNG.

    The widget itself is a hidden child of the panel. Its script keeps the copy up to date after a page reload.
    """

    _esm = KEEPER_SCRIPT
    opening = Unicode().tag(sync=True)
    bundle = Dict().tag(sync=True)

    def __init__(self) -> None:
        name = f"sacnb-saved-{uuid.uuid4().hex}"
        super().__init__(opening=f'<div class="{name}">', layout={"display": "none"})
        # The live panel includes this CSS, so the copy shows only where the panel cannot load.
        self.hiding_rule = f".{name}, .jp-OutputArea-child:has(.{name}) {{ display: none !important; }}"
        self._output: DisplayHandle | None = None
        self._shows: object = None

    def _bundle(self, state: PanelState) -> NamedValues:
        """Return the state as a MIME bundle."""
        unfinished = state.running and state.shown and "The run had not ended when this notebook was saved."
        notices = [text for text in (state.error, state.mark, unfinished) if text]
        parts = [paragraph(text, "problem") for text in notices]
        bundle = {"text/plain": " ".join(notices)}
        if sheet := state.shown:
            pictures = [picture(name, png) for name, png in sheet.pictures.items()]
            parts += [*sheet.report.answer, *sheet.report.findings, *pictures, *sheet.report.details]
            if pictures:  # for viewers that do not render HTML
                bundle["image/png"] = _stacked(sheet.pictures.values())
        else:
            parts.append(paragraph("Nothing was measured when this notebook was saved.", "quiet"))
        return bundle | {"text/html": f"{self.opening}<style>{DEAD_PANEL_RULE}</style>{as_html(parts)}</div>"}

    def display(self, state: PanelState) -> None:
        self._output = display(self._bundle(state), raw=True, display_id=self.opening)

    def update(self, state: PanelState) -> None:
        """Update the displayed copy if its content has changed."""
        sheet = state.shown
        content = sheet and (sheet.pictures, sheet.report, state.running), state.mark, state.error
        if self._output and content != self._shows:
            self._shows = content
            self._output.update(bundle := self._bundle(state), raw=True)
            self.bundle = bundle
