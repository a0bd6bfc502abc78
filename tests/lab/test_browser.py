"""The notebooks in real JupyterLab, used as an impatient person would."""

import csv
import json
import os
import re

import pytest
from stand_in import editor

pytest.importorskip("nbformat", reason="Jupyter's libraries do not load here", exc_type=ImportError)
pytest.importorskip("playwright")

import nbformat
from browser import CHROMIUM, browser_page, button, command, jupyter_lab, open_notebook, panels, plot, show_dashboard
from demos import demo_bytes, raw, step
from playwright.sync_api import expect
from runs import make_run
from stand_in import as_build

pytestmark = [
    pytest.mark.slow,
    pytest.mark.alone,
    pytest.mark.skipif(not CHROMIUM and not os.environ.get("CI"), reason="needs Chromium"),
]
expect.set_options(timeout=90_000)
FONT_SIZE = "part => parseFloat(getComputedStyle(part).fontSize)"
IS_WHOLE = "part => part.scrollWidth <= part.clientWidth && part.scrollHeight <= part.clientHeight"
ON_SCREEN = "async image => Array.from(new Uint8Array(await (await fetch(image.src)).arrayBuffer()))"


@pytest.fixture
def lab(tmp_path):
    with jupyter_lab(tmp_path) as (server, address), browser_page(address) as page:
        yield server, page


def fill(within, label, value):
    within.get_by_label(label, exact=True).fill(str(value))
    within.get_by_label(label, exact=True).press("Tab")


def save(page):
    command(page, "docmanager:save")
    page.wait_for_function("!window.jupyterapp.shell.currentWidget.context.model.dirty")


def top_of(part, whole):
    return round(part.bounding_box()["y"] - whole.bounding_box()["y"])


def download(page, name):
    with page.expect_download() as event:
        page.get_by_role("link", name=name).click()
    return event.value.path().read_bytes()


def test_a_laptop_shows_the_box_run_and_the_plot_and_an_export_is_the_screen(lab):
    _, page = lab
    show_dashboard(page)
    page.get_by_label("fast", exact=True).check()
    fill(page, "rounds", 3)
    button(page, "Run").dblclick()
    expect(page.get_by_text("Done", exact=True)).to_be_visible()
    page.get_by_label("Workload").scroll_into_view_if_needed()
    for part in (page.get_by_label("fast", exact=True), button(page, "Run"), plot(page)):
        expect(part).to_be_in_viewport(ratio=0.99, timeout=5000)
    expect(page.get_by_text("The fastest verified variant is fast").first).to_be_in_viewport(ratio=0.99, timeout=5000)
    button(page, "Export").click()
    expect(page.get_by_role("link", name="speedups-column.pdf")).to_be_visible()

    page.get_by_label("Time", exact=True).select_option("acting")
    expect(page.get_by_text("Out of date. This has changed since the measurement: the mode").first).to_be_visible()
    button(page, "Run").click()
    expect(page.get_by_role("link", name="overview.png")).to_have_count(0)
    expect(page.get_by_text("Done", exact=True)).to_be_visible()
    expect(panels(page).get_by_text("Out of date")).to_have_count(0)
    button(page, "Export").click()
    assert download(page, "overview.png") == bytes(plot(page).evaluate(ON_SCREEN))
    rows = list(csv.DictReader(download(page, "results.csv").decode("utf-8-sig").splitlines()))
    shown = [row.locator("td").all_inner_texts() for row in panels(page).locator("table tr:has(td)").all()]
    assert [(row["variant"], row["workload"], row["mode"]) for row in rows] == [(s[0], "3DBall", "act") for s in shown]
    for row, cells in zip(rows, shown, strict=True):
        assert 1e3 * float(row["median_seconds"]) == pytest.approx(float(cells[2]), rel=0.006)  # three digits

    page.set_viewport_size({"width": 900, "height": 768})
    for name in ("jit_script", "fork", "forward_threads", "backward_threads"):
        box = page.get_by_label(name, exact=True)
        if name == "jit_script":
            box.locator("xpath=ancestor::*[.//select][1]//select").select_option("each network")
        box.check()
    button(page, "Add").click()
    assert page.get_by_role("button", name=re.compile(r"backward_threads\s+✕")).evaluate(IS_WHOLE)
    page.wait_for_function("(p => p.scrollWidth <= p.clientWidth + 1)(document.querySelector('.sacnb-panel'))")


def test_a_run_outlives_a_reload_and_is_saved_and_ends_when_its_cell_is_run_again(lab, workers_alive, tmp_path):
    server, page = lab
    show_dashboard(page)
    fork = page.get_by_label("fork", exact=True)
    place = top_of(fork, panels(page))
    page.get_by_label("jit_trace", exact=True).check()
    expect(page.get_by_label("jit_script", exact=True)).to_be_disabled()
    expect(button(page, "Add")).to_be_visible()
    assert top_of(fork, panels(page)) == place
    fill(page, "rounds", 5000)
    button(page, "Run").click()
    expect(page.get_by_text(re.compile(r"Round \d+ of 5000"))).to_be_visible()
    save(page)
    page.reload()
    expect(plot(page)).not_to_have_attribute("src", plot(page).get_attribute("src"))
    button(page, "Stop").click()
    stopped = re.compile(r"The run was stopped after \d+ of 5000 rounds")
    expect(page.get_by_text(stopped)).to_have_count(2)  # in the panel, and in its copy
    assert not workers_alive(server.pid)
    save(page)
    saved = nbformat.read(tmp_path / "notebooks" / "01_playground.ipynb", 4).cells[1].outputs[-1].data
    assert panels(page).get_by_text(stopped).inner_text() in saved["text/html"]
    assert "image/png" in saved

    button(page, "Run").click()
    expect(page.get_by_text(re.compile(r"Round \d+ of 5000"))).to_be_visible()
    running = workers_alive(server.pid)
    assert len(running) == 2
    command(page, "notebook:run-all-cells")
    for worker in running:
        worker.wait(30)
    expect(button(page, "Export")).to_be_disabled()
    expect(button(page, "Run")).to_be_enabled()
    expect(page.get_by_label("jit_trace", exact=True)).to_be_checked()
    expect(page.get_by_label("rounds", exact=True)).to_have_value("5000")


def test_stop_after_run_all_and_the_saved_notebook_without_its_kernel(lab, workers_alive):
    server, page = lab
    open_notebook(page, "04_futures_and_threads.ipynb")
    page.set_viewport_size({"width": 1366, "height": 5000})  # JupyterLab draws only the cells in view
    command(page, "notebook:run-all-cells")
    expect(panels(page).nth(2).get_by_text("Waiting for another experiment")).to_be_visible()
    button(panels(page).nth(2), "Stop").click()
    expect(panels(page).nth(2).get_by_text("Stopped", exact=True)).to_be_visible()
    expect(panels(page).first.get_by_text(re.compile(r"Round [3-7] of 8"))).to_be_visible()
    button(panels(page).first, "Stop").click()
    for panel in panels(page).all():
        expect(button(panel, "Run")).to_be_enabled()
    expect(page.get_by_text("Stopped", exact=True)).to_have_count(4)
    assert not workers_alive(server.pid)
    assert not plot(panels(page).nth(1)).count()

    expect(page.get_by_text("The run was stopped")).to_have_count(2)
    save(page)
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    page.reload()
    expect(page.locator("[class^=sacnb-saved] table")).to_be_visible()
    dead = page.get_by_text(re.compile("Loading widget|Error displaying widget"))
    expect(dead).to_have_count(4)
    assert not any(line.is_visible() for line in dead.all())


def test_notebook_09_changes_from_the_ball_to_a_build_and_the_editor(lab, tmp_path):
    _, page = lab
    (tmp_path / "ppo.yaml").write_text("behaviors:\n  Ball:\n    trainer_type: ppo\n", encoding="utf-8")
    open_notebook(page, "09_who_waits_for_whom.ipynb")
    page.set_viewport_size({"width": 1366, "height": 3000})
    command(page, "notebook:run-all-cells")
    expect(page.get_by_text(re.compile(r"Then Python waited for [\d.]+ ms"))).to_be_visible()
    expect(plot(page)).to_be_visible()
    button(page, "Stop").click()
    expect(panels(page).get_by_text("The trial was stopped")).to_be_visible()

    page.get_by_label("Play", exact=True).select_option("your build")
    edits = {"build": as_build(tmp_path), "config": tmp_path / "ppo.yaml", "players": 1, "seconds each": 0.3}
    for label, value in edits.items():
        fill(page, label, value)
    page.get_by_label("in_order loop").uncheck()
    button(page, "Run").click()
    expect(page.get_by_text("Done", exact=True)).to_be_visible()
    expect(panels(page).get_by_text(re.compile("mlagents-learn .*--num-envs 1"))).to_be_visible()
    expect(panels(page).locator("img.widget-image")).to_have_count(2)
    button(page, "Export").click()
    points = json.loads(download(page, "trial.json"))["points"]
    assert [(point["loop"], point["num_envs"]) for point in points] == [("floor", 1), ("fast", 1)]

    page.get_by_label("Play", exact=True).select_option("the Editor")
    button(page, "Run").click()
    prompt = panels(page).get_by_text("Press Play in the Unity Editor")
    assert prompt.evaluate(FONT_SIZE) > 1.4 * button(page, "Run").evaluate(FONT_SIZE)
    assert "`" not in panels(page).get_by_text("from a container").inner_text()
    with editor() as press_play:
        press_play()
        expect(page.get_by_text("Done", exact=True)).to_be_visible()
    expect(panels(page).get_by_text(re.compile("^The Editor with .*ppo.yaml"))).to_be_visible()
    button(page, "Run").click()
    expect(prompt).to_be_visible()
    button(page, "Stop").click()
    expect(panels(page).get_by_text("Out of date. The last run measured nothing")).to_be_visible()


def test_large_recordings_are_uploaded_together(lab, tmp_path):
    _, page = lab
    content = demo_bytes([step([raw([n] * 3000)], discrete=[1]) for n in range(1000)], branches=[4])
    assert len(content) > 11 * 2**20
    files = [tmp_path / "first.demo", tmp_path / "second.demo"]
    for file in files:
        file.write_bytes(content)
    show_dashboard(page)
    page.get_by_label("Workload").select_option("your own files")
    panels(page).locator("input[type=file][accept]").set_input_files(files)
    expect(page.get_by_text("1,998 recorded transitions")).to_be_visible()
    expect(button(page, "Upload")).to_be_enabled()


def test_a_picked_folder_is_diagnosed(lab, tmp_path):
    _, page = lab
    run = make_run(tmp_path / "elsewhere" / "slow run")
    (run / "My Agent" / "last_replay_buffer.hdf5").write_bytes(b"not needed")
    open_notebook(page, "02_your_own_project.ipynb")
    command(page, "notebook:run-all-cells")
    button(panels(page).first, "Stop").click()
    panels(page).locator("input[webkitdirectory]").set_input_files(run)
    answer = panels(page).get_by_text("slow run took 17 minutes")
    run_button = button(panels(page).first, "Run")
    expect(answer).to_be_visible()
    assert 0 < answer.bounding_box()["y"] - run_button.bounding_box()["y"] < 200
    expect(page.get_by_text("Uploaded 3 files")).to_be_visible()


def test_run_all_offers_to_resume_a_stopped_training_in_a_new_kernel(lab):
    _, page = lab
    open_notebook(page, "07_training.ipynb")
    command(page, "notebook:run-all-cells")
    expect(plot(page)).to_be_visible()
    button(page, "Stop").click()
    expect(button(page, "Resume")).to_be_enabled()
    checkpoint = panels(page).get_by_text("Checkpoint: ").inner_text()
    page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    command(page, "notebook:run-all-cells")
    button(page, "Start over").wait_for()
    expect(button(page, "Stop")).to_be_disabled()
    expect(panels(page).get_by_text(checkpoint)).to_be_visible()
    button(page, "Resume").click()
    expect(panels(page).get_by_text(re.compile("Seed 0, baseline: step"))).to_be_visible()
    expect(panels(page).get_by_text(checkpoint)).to_be_visible()
