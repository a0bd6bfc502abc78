"""In real JupyterLab: the seconds from Run to the first plot and from Stop to no workers, and a screenshot."""

import argparse
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from browser import browser_page, button, jupyter_lab, plot, show_dashboard  # noqa: E402


def has_workers(server_id: int) -> bool:
    for child in psutil.Process(server_id).children(recursive=True):
        with suppress(psutil.Error):
            if "sacnb.measure.worker" in " ".join(child.cmdline()):
                return True
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", type=Path)
    screenshot = parser.parse_args().screenshot
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter_lab(Path(folder)) as (server, address),
        browser_page(address, 2200) as page,
    ):
        show_dashboard(page)
        for number, names in enumerate([["jit_script", "fork"], ["forward_threads"], ["fast"]]):
            for name in names:
                page.get_by_label(name, exact=True).check()
            start = time.perf_counter()
            button(page, "Run").click()
            if number == 0:
                plot(page).wait_for()
                print(f"first plot after {time.perf_counter() - start:.1f} s")
            if number == 2:
                break
            page.get_by_text(" of 12" if number else "Setting up jit").wait_for()
            start = time.perf_counter()
            button(page, "Stop").click()
            page.get_by_text("Stopped", exact=True).wait_for()
            assert not has_workers(server.pid)
            print(f"stopped {'in a round' if number else 'in a set-up'} after {time.perf_counter() - start:.1f} s")
            for name in names:
                page.get_by_label(name, exact=True).uncheck()
        page.get_by_text("Done", exact=True).wait_for()
        if screenshot:
            page.get_by_role("heading", name="The playground").scroll_into_view_if_needed()
            page.wait_for_timeout(1000)
            panel = page.locator(".jp-OutputArea-output").first.bounding_box()
            height = plot(page).bounding_box()["y"] + 250 - panel["y"]
            page.screenshot(path=screenshot, clip=panel | {"height": height})


if __name__ == "__main__":
    main()
