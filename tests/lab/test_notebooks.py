"""Each notebook runs from top to bottom in a fresh kernel, on a small budget, and its outcomes are checked there."""

import pytest

pytest.importorskip("nbformat", reason="Jupyter's libraries do not load here", exc_type=ImportError)

import nbclient
import nbformat
from places import FORMATS

from sacnb.core.files import shipped

SMALL_BUDGET = """
TIMING = {"rounds": 3, "seconds": 0.01}
AXES, BUDGET, STEPS, SEEDS = {"batch_size": [16, 32], "hidden_units": [8, 16], "threads": [1]}, 4, 1500, 2
PLAYERS, SECONDS, WIDTHS = [2], 0.3, [8, 16]
"""
EVERY_PANEL = """
from sacnb.lab.panels.panel import Panel
for name, panel in list(globals().items()):
    if isinstance(panel, Panel) and not name.startswith("_") and (panel.outcome or panel.error):
        assert panel.error is None and panel.state.status == "Done" and not panel.state.mark, (name, panel.state)
        panel.export()
        assert panel.error is None and "download=" in panel.downloads.value, (name, panel.error)

def verified(panel):
    return {each.name for each, speedup in panel.outcome.ranking()}

def assert_same_steps(updates, weights, atol):
    start, ends = [weight.clone() for weight in weights], []
    for miniature in updates.values():
        torch._foreach_copy_(weights, start)
        miniature()
        ends.append([weight - before for weight, before in zip(weights, start)])
    for end in ends[1:]:
        torch.testing.assert_close(end, ends[0], atol=atol, rtol=1e-3)
"""
NEED_A_VERDICT = ("02", "06", "09")  # which a busy machine withholds
SHORTCUTS = """
assert verified(shortcuts) == {"no_grad_outside", "dtype=float64"} and verified(acting) == {"critic_when_acting"}
for each in shortcuts.outcome.variants + acting.outcome.variants:
    assert each.rounds and (each.equivalent or " state" in each.problem), each.problem
assert verified(playground) == {"my_soft_update"}
"""
CHECKS = {
    "01_playground": """
assert playground.run_button and playground.result is None
playground.variants.add("fast")
playground.display_and_run()
assert verified(playground) == {"fast"}
""",
    "02_your_own_project": """
assert "waiting for Unity" in project.footnotes.value
assert " took " in project.answer.value
assert "This run took" in project.reading.value and len(project.pictures.children) == 2
assert project.outcome.source.keys() >= {"config", "run", "checkpoint"} and verified(project) == {"fast"}
assert "learned alike" in comparison.reading.value and "sacnb" in comparison.outcome.differences["trainer_type"]
""",
    "03_trace_script_compile": """
assert "aten::tanh_backward" in graphs.outcome.texts["update"]
assert torch.allclose(scripted(wild), policy(wild)) and not torch.allclose(traced(wild), policy(wild))
assert verified(updating) == {"jit_trace", "jit_trace=update", "jit_script=update"}
assert all(sizes.outcome.speedup("jit_trace=update", point) for point in sizes.outcome.grid())
assert_same_steps(updates, plain, atol=1e-7)
assert verified(acting) == {"jit_trace", "jit_script", "fast"}
""",
    "04_futures_and_threads": """
lanes = lambda panel, name: len({span[1] for span in panel.outcome[name].timeline})
assert lanes(forks, "jit_script=update") == 1 < lanes(forks, "jit_script=update+fork")
assert lanes(forks, "jit_script+fork") > 1 and lanes(threads, "backward_threads") == 3
assert [len(verified(panel)) for panel in (forks, threads, settings)] == [3, 3, 3]
assert len(sizes.outcome.points) == 2 and "prim::fork" in str(forked_updates.graph)
assert_same_steps(updates, plain[0] + plain[1], atol=3e-8)
assert [output.requires_grad for output in outputs.values()] == [False, True]
""",
    "05_shortcuts_and_your_own": SHORTCUTS
    + """
assert [each.exact for each in changed.outcome.variants] == [True, True, False, False] and not changed.outcome.failures
assert [run.exact for run in learning.outcome] == [True, False] * 2 and "changes the maths" in learning.reading.value
""",
    "06_profile_sweep_tune": """
assert profiled.outcome.operators and "sac_losses" in str(profiled.outcome.functions)
profiled.functions.order.value = "calls"
assert "<td>" in profiled.functions.body.value
assert all(swept.outcome.speedup("fast", point) for point in swept.outcome.grid()) and len(swept.pictures.children) == 2
assert len(verified(ablation)) == 6 and tuned.outcome.winner and "fast" in verified(tuned)
""",
    "07_training": """
assert [(run.variant, run.seed) for run in training.outcome] == [(v, s) for s in (0, 1) for v in ("baseline", "fast")]
assert all(run.updates > 100 and run.episodes for run in training.outcome)
assert len(list(training.saved.glob("*/Ball/checkpoint.pt"))) == 4
""",
    "08_anatomy_of_an_update": """
assert "blend_at_once" in plan._repr_html_() and sacnb.verify(workload, plan) and not sacnb.verify(workload, wrong)
assert verified(timed) == {"one_blend", "one_blend+fused_adam"}
""",
    "09_who_waits_for_whom": """
assert len(decisions) == 12 and heard - start > 0.004
assert [(each.loop, each.num_envs) for each in loop.outcome.points] == [("floor", 2), ("in_order", 2), ("fast", 2)]
assert "held back by" in loop.answer.value and len(loop.pictures.children) == 2
""",
}


def test_every_notebook_has_checks_and_no_stored_output():
    paths = sorted(shipped("notebooks").glob("*.ipynb"))
    assert [path.stem for path in paths] == list(CHECKS)
    assert not any(cell.get("outputs") for path in paths for cell in nbformat.read(path, 4).cells)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.alone] if name[:2] in NEED_A_VERDICT else []) for name in CHECKS]
)
def test_notebook(name, tmp_path):
    notebook = nbformat.read(shipped("notebooks") / f"{name}.ipynb", 4)
    for cell in notebook.cells:
        cell.source += SMALL_BUDGET if "parameters" in cell.metadata.get("tags", ()) else ""
    notebook.cells.append(nbformat.v4.new_code_cell(EVERY_PANEL + CHECKS[name]))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("application/vnd.jupyter.widget-view+json" in output.get("data", ()) for output in outputs)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    for cell in notebook.cells:
        if ".launch()" in cell.source or ".display_and_run()" in cell.source:
            saved = cell.outputs[-1].data["text/html"]  # what a viewer without a kernel shows
            assert "graphs" in cell.source or ("data:image/png" in saved and "Nothing was measured" not in saved)
            assert "Panel(" in cell.source or "<table" in saved


@pytest.mark.parametrize(
    "arguments",
    [
        '"3DBall", trainer_type="ppo"',
        pytest.param('"PushBlock"', marks=pytest.mark.slow),
        pytest.param('"Hallway"', marks=pytest.mark.slow),
    ],
)
def test_notebook_08_takes_other_workloads(arguments):
    cells = nbformat.read(shipped("notebooks") / "08_anatomy_of_an_update.ipynb", 4).cells
    *sources, _timing = (cell.source for cell in cells if cell.cell_type == "code")
    printed = []
    exec("\n".join(sources).replace('"3DBall"', arguments), {"print": lambda *values: printed.extend(values)})
    right, wrong = printed[-2:]
    assert right
    assert "weights differ" in wrong.problem


@pytest.mark.slow
@pytest.mark.exhaustive
def test_notebook_05_of_the_first_release(tmp_path):
    notebook = nbformat.read(FORMATS / "notebook-05-of-0.1.0.ipynb", 4)
    for cell in notebook.cells:
        cell.source += SMALL_BUDGET if "parameters" in cell.metadata.get("tags", ()) else ""
    notebook.cells.append(nbformat.v4.new_code_cell(EVERY_PANEL + SHORTCUTS))
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert notebook.cells[-1].execution_count
