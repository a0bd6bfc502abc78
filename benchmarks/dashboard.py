"""In real JupyterLab: the seconds from Run to the first plot and from Stop to no workers, and a screenshot."""

import argparse
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from playwright.sync_api import Page, expect

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from browser import browser_page, button, jupyter_lab, panels, show_dashboard  # noqa: E402

STOPS = {  # the toggle to run, and the status at which Stop is pressed
    "in a round": ("fork", r"Round 2 of"),
    "while workers start": ("jit_script", r"Starting workers"),
    "while compiling": ("compile", r"Setting up compile"),
}
PICTURED = ("jit_script", "jit_script=update", "jit_trace=update", "compile=update", "fast")


def has_workers(server_id: int) -> bool:
    for child in psutil.Process(server_id).children(recursive=True):
        with suppress(psutil.Error):
            if "sacnb.lab.timing.worker_main" in " ".join(child.cmdline()):
                return True
    return False


def seconds_to_plot(page: Page) -> float:
    page.wait_for_timeout(1000)
    start = time.perf_counter()
    button(page, "Run").click()
    page.wait_for_function("document.querySelector('img.widget-image')")
    return time.perf_counter() - start


def seconds_to_stop(page: Page, server_id: int) -> float:
    start = time.perf_counter()
    button(page, "Stop").click()
    page.wait_for_function("[...document.querySelectorAll('.sacnb-panel p')].some(p => p.textContent === 'Stopped')")
    assert not has_workers(server_id)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--screenshot", type=Path)
    screenshot = parser.parse_args().screenshot
    with (
        tempfile.TemporaryDirectory() as folder,
        jupyter_lab(Path(folder)) as (server, address),
        browser_page(address, height=1800) as page,
    ):
        show_dashboard(page)
        page.get_by_text("Graphs", exact=True).click()
        for number, (phase, (name, status)) in enumerate(STOPS.items()):
            page.get_by_label(name, exact=True).check()
            if number == 0:
                print(f"a first plot after {seconds_to_plot(page):.1f} s")
            else:
                button(page, "Run").click()
            page.wait_for_function(f"/{status}/.test(document.querySelector('.sacnb-panel').textContent)")
            print(f"stopped {phase} after {seconds_to_stop(page, server.pid):.1f} s")
            expect(button(page, "Run")).to_be_enabled()
            page.get_by_role("button", name=re.compile(f"^{name}(=update)?\\s+✕")).click()
            expect(page.get_by_label(name, exact=True)).not_to_be_checked()
        if screenshot:
            for variant in PICTURED:
                name, _, scope = variant.partition("=")
                box = page.get_by_label(name, exact=True)
                if name != "fast":
                    menu = box.locator("xpath=ancestor::*[.//select][1]//select")
                    menu.select_option("whole update" if scope else "each network")
                box.check()
                page.get_by_text(f"The ticks make {variant}.").wait_for()
                button(page, "Add").click()
                page.get_by_text("Tick optimizations to make").wait_for()
            page.get_by_text("Graphs", exact=True).click()
            button(page, "Run").click()
            page.get_by_text("Done", exact=True).wait_for()
            page.wait_for_timeout(1000)
            print(panels(page).locator("table").inner_text())
            panel = panels(page).bounding_box()
            table = panels(page).locator("table").bounding_box()
            page.screenshot(path=screenshot, clip=panel | {"height": table["y"] + table["height"] + 8 - panel["y"]})


if __name__ == "__main__":
    main()
