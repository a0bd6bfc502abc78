"""Every panel under seeded random events: what it shows belongs to its controls, or is marked as out of date."""

import random
import threading
from dataclasses import dataclass
from functools import partial

import pytest
from ipywidgets import Checkbox, Dropdown, Text
from made_up import until

import sacnb
from sacnb.lab.panels import _labelled, panel as panel_module
from sacnb.lab.report import Report, Reported, paragraph

PANELS = {
    "experiment": lambda: sacnb.Experiment("3DBall", ["fast", "fork"]),
    "ablation": sacnb.AblationPanel,
    "tune": sacnb.TunePanel,
    "sweep": lambda: sacnb.SweepPanel("3DBall", ["fast"], {"batch_size": [8]}),
    "profile": lambda: sacnb.ProfilePanel(variant="fast"),
    "graphs": sacnb.GraphPanel,
    "training": sacnb.TrainingPanel,
    "loops": sacnb.LoopPanel,
    "comparison": lambda: sacnb.ComparePanel("a", "b"),
}
TEXTS = ["", "fast", "fork", "8", "8, 16", "no such", '"open']
NOT_MEASURED = ("resume", "folder", "_falls_back", "runs")  # arguments that do not change what a job measures


@dataclass
class Outcome(Reported):
    """The arguments that the panel's real job would have got."""

    number: int
    arguments: str
    is_empty = False
    possible_references = ("baseline",)
    functions = operators = ()

    def report(self):
        return Report([paragraph(f"Job {self.number}.")])


def arguments_of(job):
    if isinstance(job, partial):
        given = dict(enumerate(job.args)) | job.keywords
    elif hasattr(job, "__self__"):
        given = vars(job.__self__)
    else:
        given = dict(enumerate(cell.cell_contents for cell in job.__closure__))
    return repr({name: value for name, value in given.items() if name not in NOT_MEASURED})


def inputs_of(panel):
    found = _labelled(panel.remembered)
    if controls := found.pop("'s value", None) and getattr(panel, "workload_controls", None):
        found |= {"Workload": controls.picker, "algorithm": controls.algorithm, "batch": controls.sizes["batch_size"]}
    return [widget for label, widget in found.items() if hasattr(widget, "value") and label != "reference"]


def edit(widget, draw, originals):
    original = originals.setdefault(widget, widget.value)
    if widget.value != original and draw.random() < 0.7:
        widget.value = original
    elif isinstance(widget, Dropdown):
        widget.index = draw.randrange(len(widget.options))
    elif isinstance(widget, Checkbox):
        widget.value = not widget.value
    else:
        widget.value = draw.choice(TEXTS if isinstance(widget, Text) else [-1, 0, 4, 32])


@pytest.mark.parametrize("name", PANELS)
def test_what_is_shown_belongs_to_the_controls_or_is_marked(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(panel_module, "exported_files", lambda outcome, *_: {"text": str(outcome).encode()})
    panel = PANELS[name]()
    real_job = panel.job
    jobs = []
    ending = None
    released = threading.Event()

    def made_up_job():
        outcome = Outcome(len(jobs), arguments_of(real_job()))
        panel.settings()  # a job with a bad value never starts
        jobs.append(outcome)

        def work(monitor):
            until(lambda: released.is_set() or monitor.stopped)
            monitor.report(0.5, "working")
            if ending == "error":
                raise sacnb.SacnbError("broken")
            return outcome

        return work

    panel.job = made_up_job
    panel.viewed = lambda measured: measured
    panel.figures = lambda outcome: {}
    panel.report = Outcome.report
    draw = random.Random(name)
    originals = {}
    current = marked = 0
    for _ in range(150):
        changed = [widget for widget, value in originals.items() if widget.value != value]
        if draw.random() < 0.5:
            edit(draw.choice(changed if changed and draw.random() < 0.6 else inputs_of(panel)), draw, originals)
        elif not panel.running:
            released.clear()
            panel.run()
        else:
            ending = draw.choice(["done", "done", "stop", "error"])
            panel.stop() if ending == "stop" else released.set()
            panel.wait()
            panel.export()
        if not (shown := panel.outcome):
            continue
        assert f"Job {shown.number}." in panel.answer.value
        if panel.downloads.value:
            assert (panel.state.shown.export_folder / "text").read_text("utf-8") == str(shown)
        if panel.state.mark:
            marked += 1
            assert "sacnb-out-of-date" in panel.answer._dom_classes
            assert "Out of date" in panel.message.value or "previous run" in panel.message.value
        else:
            current += 1
            assert shown is jobs[-1]
            assert shown.arguments == arguments_of(real_job())
    panel.stop()
    panel.wait()
    assert min(current, marked) > 0


@pytest.mark.parametrize(
    ("name", "label", "value"),
    [("loops", "players", "1, many"), ("sweep", "batch_size", "8, x9"), ("tune", "rounds", -7)],
)
def test_a_value_that_cannot_be_used_is_named(name, label, value):
    panel = PANELS[name]()
    panel.viewed = lambda measured: measured
    panel.update(sheet=panel_module.Sheet(None, panel.settings(), None, {}, Report()))
    _labelled(panel.remembered)[label].value = value
    assert str(value) in panel.state.mark


def test_edited_code_is_reported_as_such(catalogue):
    sacnb.optimization("Mine.", name="mine")(lambda plan: plan.replace(threads=1))
    panel = sacnb.Experiment("3DBall", ["mine"])
    panel.viewed = lambda measured: measured
    panel.update(sheet=panel_module.Sheet(None, panel.settings(), None, {}, Report()))
    sacnb.optimization("Mine.", name="mine")(lambda plan: plan.replace(threads=2))
    panel.refresh()
    assert panel.state.differences == ["the code of mine"]
