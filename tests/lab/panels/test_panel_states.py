"""A playground under any order of ticks, edits, runs, stops, removals and exports, beside a plain model of it."""

import csv
import json
from dataclasses import dataclass

from hypothesis import Phase, settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test as run_machine,
)

import sacnb
from sacnb.lab import export
from sacnb.lab.panels import panel
from sacnb.optimizations.variants import variant_name

TOGGLES = ["tensor_replay", "foreach_adam", "fork"]  # in the order of a variant's name


def essence(result):
    """Which run this is, of what, and with which rows."""
    return [result.notes[0], result.caption, [each.name for each in result.variants[1:]]]


class Figure:
    """Drawing is slow, so a picture here is the essence of the result that it was drawn from."""

    def __init__(self, result):
        self.content = json.dumps(essence(result)).encode()

    def encoded(self, *format, **options):
        return self.content


class Board(sacnb.Playground):
    def figures(self, outcome):
        return {"overview": Figure(outcome)}


@dataclass
class Run:
    number: int
    controls: dict
    names: list
    is_sketch: bool = False  # it was stopped before its first round


def machine_for(runner, folder):
    class Machine(RuleBasedStateMachine):
        @initialize()
        def open_dashboard(self):
            self.board = Board(folder=folder)
            self.controls = {"preset": "3DBall", "batch": 64, "mode": "update"}
            self.ticks = set()
            self.names = []
            self.removed = set()
            self.kept = self.job = None  # the last run that counts, and the one that is running
            self.failed = self.measured_nothing = False

        def teardown(self):
            self.board.stop()
            self.board.wait()

        @property
        def ticked(self):
            return variant_name([name for name in TOGGLES if name in self.ticks])

        def list_ticked(self):
            if self.ticks and self.ticked not in self.names:
                self.names.append(self.ticked)
                self.removed.discard(self.ticked)

        @rule(name=st.sampled_from(TOGGLES))
        def tick(self, name):
            self.ticks ^= {name}
            self.board.optimizations.toggles[name].box.value = name in self.ticks

        @precondition(lambda self: self.ticks)
        @rule()
        def add(self):
            self.board.add_button.click()
            self.list_ticked()
            self.ticks = set()

        @precondition(lambda self: self.names)
        @rule(data=st.data())
        def remove(self, data):
            name = data.draw(st.sampled_from(self.names))
            self.board.variants.remove(name)
            self.names.remove(name)
            self.removed.add(name)
            if name == self.ticked:
                self.ticks = set()

        @rule(choice=st.sampled_from([("3DBall", 64), ("PushBlock", 128)]))
        def pick(self, choice):
            if choice[0] != self.controls["preset"]:
                self.controls["preset"], self.controls["batch"] = choice
                self.board.workload_controls.picker.value = choice[0]

        @rule(batch=st.sampled_from([64, 128]))
        def edit(self, batch):
            self.controls["batch"] = self.board.workload_controls.sizes["batch_size"].value = batch

        @rule(mode=st.sampled_from(["update", "act"]))
        def switch_mode(self, mode):
            self.controls["mode"] = self.board.timing["mode"].value = mode

        @precondition(lambda self: not self.job)
        @rule(phase=st.sampled_from(["set-up", "rounds"]))
        def start(self, phase):
            runner.hold_in = phase
            runner.error = None
            self.failed = self.measured_nothing = False
            self.board.run_button.click()
            assert runner.holding.wait(20)
            self.list_ticked()
            if not self.names:
                self.names.append("baseline")
                self.removed.discard("baseline")
            self.job = Run(len(runner.calls), dict(self.controls), list(self.names))

        @precondition(lambda self: self.job)
        @rule(ending=st.sampled_from(["done", "stop", "error"]))
        def end(self, ending):
            early = runner.hold_in == "set-up"
            self.failed = early and ending == "error"
            runner.error = RuntimeError("broken") if self.failed else None
            self.board.stop_button.click() if ending == "stop" else runner.go_on()
            self.board.wait()
            if not early or ending == "done":
                self.kept = self.job
            elif ending == "stop" and self.shown is self.job:
                self.kept = self.job
                self.job.is_sketch = True
            self.measured_nothing = self.kept is not self.job
            self.job = None

        @property
        def shown(self):
            """A job's first sketch takes the place of no result."""
            if self.job and runner.hold_in == "set-up" and self.kept and not self.kept.is_sketch:
                return self.kept
            return self.job or self.kept

        @rule()
        def run_through(self):
            if not self.job:
                self.start("rounds")
            self.end("done")

        @precondition(lambda self: self.kept and not self.job)
        @rule()
        def export(self):
            self.board.export()
            assert self.board.downloads.value

        @invariant()
        def the_controls_hold_what_was_chosen(self):
            workload = self.board.workload_controls.workload
            assert (workload.name, workload.batch_size) == (self.controls["preset"], self.controls["batch"])
            assert self.board.variants.names == self.names

        @invariant()
        def the_screen_shows_one_run_and_says_when_it_is_out_of_date(self):
            board = self.board
            run = self.shown
            if not run:
                assert not (board.pictures.children or board.reading.value or board.downloads.value)
                return
            number, caption, rows = essence(board.outcome)
            assert json.loads(bytes(board.pictures.children[0].value)) == [number, caption, rows]
            assert number == f"This is run {run.number}."
            assert number in board.footnotes.value
            assert caption in board.reading.value
            assert caption.startswith(run.controls["preset"])
            assert f"batch {run.controls['batch']}" in caption
            assert f"Mode {run.controls['mode']}" in caption
            if not (run.is_sketch or (run is self.job and runner.hold_in == "set-up")):
                assert rows == [name for name in run.names if name not in self.removed]
            wanted = {*self.names, *([self.ticked] if self.ticks else [])}
            differs = run.controls != self.controls or not wanted <= set(run.names) - self.removed
            marked = "Out of date" in board.message.value
            assert (marked or bool(self.job and run is not self.job)) == (
                "sacnb-out-of-date" in board.pictures._dom_classes
            )
            assert marked == (differs or self.measured_nothing)
            assert marked or "broken" not in board.message.value

        @invariant()
        def download_links_belong_to_the_screen(self):
            if not self.board.downloads.value:
                return
            saved = self.board.state.sheet.export_folder
            shown = essence(self.board.outcome)
            assert str(saved) in self.board.downloads.value
            assert not self.job
            assert essence(sacnb.load_result(saved / "results.json")) == shown
            assert all(json.loads(file.read_bytes()) == shown for file in saved.glob("overview.*"))
            rows = list(csv.DictReader((saved / "results.csv").read_text(encoding="utf-8-sig").splitlines()))
            assert len(rows) == 1 + len(shown[2])
            assert {row["measured"] for row in rows} == {shown[1]}

    return Machine


def test_screen_and_export_always_belong_to_one_result(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "report_page", lambda result: "")
    monkeypatch.setattr(export, "figures_of", lambda result, width: {})
    monkeypatch.setattr(panel, "REDRAW_SECONDS", 0)
    monkeypatch.setattr(panel, "TIMING_PER_DRAWING", 0)
    quick = settings(max_examples=30, stateful_step_count=40, phases=[Phase.generate])  # shrinking takes minutes
    run_machine(machine_for(runner, tmp_path), settings=quick)
