"""Make the manual's picture of each notebook: Run All in real JupyterLab, and a screenshot of one finished panel."""

import argparse
import io
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, expect

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))
from browser import browser_page, button, command, jupyter_lab, open_notebook, panels  # noqa: E402

PICTURED_PANEL = {"06": 1}  # in the other notebooks it is the first
PATIENCE_MS = 150_000


def screenshot(page: Page, notebook: Path) -> Image.Image:
    """Return the panel from its Run button to the end of its first two plots."""
    open_notebook(page, notebook.name)
    command(page, "notebook:run-all-cells")
    panel = panels(page).nth(PICTURED_PANEL.get(notebook.name[:2], 0))
    if notebook.name.startswith("01"):
        button(panel, "Try a first comparison").click()
    expect(panel.get_by_text("Done", exact=True)).to_be_visible(timeout=PATIENCE_MS)
    page.wait_for_timeout(1000)
    top = button(panel, "Run").bounding_box()["y"] - 4
    plot = panel.locator("img.widget-image").all()[:2][-1].bounding_box()
    content = page.screenshot(clip=panel.bounding_box() | {"y": top, "height": plot["y"] + plot["height"] - top})
    return Image.open(io.BytesIO(content))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", default=[""], help="of the notebooks, such as 02 (all)")
    numbers = tuple(parser.parse_args().numbers)
    for notebook in sorted((ROOT / "notebooks").glob("*.ipynb")):
        if not notebook.name.startswith(numbers):
            continue
        with (
            tempfile.TemporaryDirectory() as folder,
            jupyter_lab(Path(folder)) as (_, address),
            browser_page(address, height=9000) as page,  # JupyterLab draws only the cells in view
        ):
            picture = screenshot(page, notebook).convert("RGB").quantize(128)
        picture.save(ROOT / "docs" / "images" / f"notebook-{notebook.name[:2]}.png", optimize=True)
        print(notebook.name, flush=True)


if __name__ == "__main__":
    main()
