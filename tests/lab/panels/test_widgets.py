"""The dashboard's behaviour without a browser. The runner is replaced, so these are quick."""

import json

import pytest
import yaml
from made_up import until

import sacnb
from sacnb.lab.panels.playground import FIRST_COMPARISON
from sacnb.lab.timing.advice import plugin_lines
from sacnb.optimizations.catalogue import CATALOGUE


@pytest.fixture
def board(tmp_path, runner):
    return sacnb.Playground(folder=tmp_path)


def tick(board, name, value=True):
    board.optimizations.toggles[name].box.value = value


def measured(board):
    return [each.name for each in board.outcome.variants[1:]]


def test_every_optimization_has_a_control(board):
    assert {*board.optimizations.toggles, *board.optimizations.settings} == set(CATALOGUE)


def test_several_variants_are_added_before_one_run(board, runner):
    board.workload_controls.sizes["batch_size"].value = 32
    tick(board, "jit_script")
    tick(board, "fork")
    assert "The ticks make jit_script=update+fork." in board.ticked.value
    board.add_button.click()
    tick(board, "fast")
    board.run().wait()
    ((workload, names),) = runner.calls
    assert names == ["jit_script=update+fork", "fast"]
    assert workload.batch_size == 32
    assert "fast, already in the comparison" in board.ticked.value
    assert not board.state.mark


def test_one_click_makes_a_first_comparison(board):
    board.first_button.click()
    board.wait()
    assert measured(board) == list(FIRST_COMPARISON)
    assert board.first_button.layout.display == "none"


def test_a_refusal_stands_beside_its_checkbox(board, runner):
    tick(board, "jit_trace")
    script = board.optimizations.toggles["jit_script"]
    assert script.box.disabled
    assert "only one of them" in script.note.value
    tick(board, "compact_images")
    board.run()
    assert "no images" in board.error
    assert not runner.calls
    board.workload_controls.picker.value = "GridWorld"
    assert "no images" not in board.optimizations.toggles["compact_images"].note.value


def test_stop_drops_a_waiting_panel_alone_and_a_running_one_with_the_queue(board, runner):
    runner.hold_in = "rounds"
    board.run_button.click()
    board.run_button.click()  # a double click
    second = sacnb.Playground().run()
    third = sacnb.Playground().run()
    until(lambda: runner.holding.is_set() and "Waiting for another experiment" in second.status.value)
    second.stop_button.click()
    assert second.wait() is None
    assert "Stopped" in second.status.value
    assert not board._monitor.stopped
    assert not third._monitor.stopped
    assert board.run_button.disabled
    board.stop_button.click()
    assert board.wait().stopped
    assert third.wait() is None
    assert len(runner.calls) == 1
    assert "Stopped" in board.status.value
    assert "Stopped" in third.status.value
    assert not board.run_button.disabled


def test_stop_takes_no_plot_away(board, runner):
    def stop_in_the_set_up():
        runner.hold_in = "set-up"
        board.run()
        assert runner.holding.wait(20)
        shown = board.outcome.notes
        board.stop()
        assert board.wait().notes == shown
        assert board.pictures.children
        return shown

    assert stop_in_the_set_up() == ["This is run 1."]
    runner.hold_in = None
    board.run().wait()
    assert stop_in_the_set_up() == ["This is run 2."]


def test_a_withheld_verdict_has_its_reason_under_run(board, result):
    result["fast"].disturbed = True
    result["fast"].competing_cores = 1.5
    board.start(lambda: lambda monitor: result).wait()
    assert "Other programs kept 1.5" in board.answer.value
    assert "verified; verdict withheld" in board.reading.value


def test_tune_joins_the_comparison(board, runner):
    board.variants.add("fork")
    board.tune_button.click()
    board.wait()
    assert measured(board) == board.variants.names == ["fork", "fast", "fast+threads=1"]
    assert "s choice is fast+threads=1" in board.footnotes.value
    assert not board.state.mark


def test_any_variant_can_be_the_reference_without_a_new_run(board, runner):
    for name in ("jit_script", "jit_script+fork"):
        board.variants.add(name)
    board.run().wait()
    board.reference.value = "jit_script"
    assert "1.50x" in board.reading.value
    assert "the speed of jit_script" in board.answer.value
    assert board.variants.names == ["jit_script", "jit_script+fork"]
    assert "the speed of the baseline" not in board.answer.value
    board.export()
    stored = json.loads((board.state.sheet.export_folder / "results.json").read_text(encoding="utf-8"))
    assert stored["reference"] == "jit_script"
    assert len(runner.calls) == 1
    assert not board.state.mark
    board.variants.remove("jit_script")
    assert board.reference.value == "baseline"
    assert "3.00x" in board.reading.value
    assert not board.downloads.value


def test_an_export_holds_the_picture_on_screen_in_three_formats(board, tmp_path):
    tick(board, "fast")
    board.run().wait()
    board.export()
    board.export()
    (folder,) = tmp_path.iterdir()
    assert (folder / "overview.png").read_bytes() == bytes(board.pictures.children[0].value)
    assert (folder / "overview.pdf").read_bytes().startswith(b"%PDF")
    assert (folder / "phases.svg").exists()
    assert all(f'download="{file.name}"' in board.downloads.value for file in folder.iterdir())


def test_the_lines_to_paste_are_valid_yaml_together(board):
    tick(board, "fast")
    lines = plugin_lines(board.run().wait())
    assert lines in board.footnotes.value
    config = yaml.safe_load(f"behaviors:\n  Agent:\n{lines}\n      batch_size: 64\n")["behaviors"]["Agent"]
    assert config == {"trainer_type": "sacnb", "hyperparameters": {"optimizations": ["fast"], "batch_size": 64}}


def test_redefining_an_optimization_outdates_its_result(runner, catalogue):
    def define(factor):
        @sacnb.optimization("Scale tau.")
        def mine(plan):
            return plan.replace(soft_update=lambda targets, sources, tau: plan.soft_update(targets, sources, factor))

    define(1)
    board = sacnb.Playground(variants=["mine"])
    board.run().wait()
    define(1)
    board.refresh()
    assert not board.state.mark
    define(2)
    board.refresh()
    assert "Out of date" in board.message.value
    assert "the code of mine" in board.message.value


def test_errors_appear_in_the_dashboard_as_text(board, runner):
    board.workload_controls.sizes["batch_size"].value = 0
    assert "batch_size must be" in board.run().message.value
    board.workload_controls.sizes["batch_size"].value = 8
    runner.error = KeyError("<b>")
    board.run().wait()
    assert "KeyError" in board.message.value
    assert "<b>" not in board.message.value
    board.export()
    assert "nothing to export" in board.message.value


def test_a_graphs_menu_offers_the_whole_update_first():
    controls = sacnb.OptimizationControls("3DBall")
    toggle = controls.toggles["jit_trace"]
    toggle.box.value = True
    assert [label for label, _ in toggle.choice.options][:2] == ["whole update", "each network"]
    assert controls.variant == "jit_trace=update"
    toggle.choice.label = "each network"
    assert controls.variant == "jit_trace"
