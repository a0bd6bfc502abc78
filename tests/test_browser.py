import os

import pytest
from browser import CHROMIUM, browser_page, button, jupyter_lab, plot, show_dashboard
from playwright.sync_api import expect

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium")]


def test_tick_run_watch_stop_and_download(tmp_path, workers_alive):
    with jupyter_lab(tmp_path) as (server, address), browser_page(address) as page:
        show_dashboard(page)
        page.get_by_label("jit_trace", exact=True).check()
        expect(page.get_by_label("jit_script", exact=True)).to_be_disabled()
        page.get_by_label("rounds").fill("500")
        page.get_by_label("rounds").press("Tab")
        button(page, "Run").click()
        first = plot(page).get_attribute("src")
        page.get_by_label("fork", exact=True).check()  # the controls answer during a run
        expect(page.get_by_text("The Q passes overlap")).to_be_visible(timeout=30_000)
        expect(page.get_by_text(" of 500")).to_be_visible(timeout=90_000)
        expect(plot(page)).not_to_have_attribute("src", first, timeout=30_000)
        assert len(workers_alive(server.pid)) == 2
        button(page, "Stop").click()
        expect(button(page, "Run")).to_be_enabled(timeout=30_000)
        assert not workers_alive(server.pid)
        button(page, "Export").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="overview.png").click()
        assert download.value.path().read_bytes().startswith(b"\x89PNG")
        expect(page.get_by_text("sacnb.bench(workload, ['jit_trace'], rounds=500)")).to_be_visible()
