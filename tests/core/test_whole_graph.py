"""The scope `update`: one graph for the whole update, and its forks."""

import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from made_up import EVERYTHING
from probing import operators

import sacnb
from sacnb.core.graph.convert import ToTorchScript
from sacnb.core.graph.record import record
from sacnb.core.graph.simplify import simplify
from sacnb.lab.timing import tuning
from sacnb.lab.timing.host import Subject
from sacnb.optimizations import fast
from sacnb.optimizations.variants import resolve
from sacnb.optimizations.verify import Verifier

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")
TORCHSCRIPT = ["jit_trace=update", "jit_script=update"]


def without_python(learner):
    """From now on, the learner fails if its update runs any of the algorithm's Python."""
    learner.step()
    learner.runner.update = mock.Mock(side_effect=AssertionError("the update ran in Python"))
    return learner


@pytest.mark.windows
@pytest.mark.parametrize("algorithm", ["sac", "ppo"])
@pytest.mark.parametrize("variant", ["jit_trace=update", "jit_script=update+fork"])
def test_every_network_follows_its_normalizer_rates_and_checkpoints(tiny, variant, algorithm):
    workload = tiny.resized(trainer_type=algorithm, learning_rate_schedule="linear", **EVERYTHING)
    assert sacnb.verify(workload, variant).problem is None


@pytest.mark.parametrize("variant", [*TORCHSCRIPT, pytest.param("compile=update", marks=pytest.mark.slow)])
def test_the_graph_runs_in_place_of_python_at_any_rate(tiny, variant):
    workload = tiny.resized(trainer_type="ppo", learning_rate_schedule="linear")
    learner, baseline = without_python(sacnb.build(workload, variant)), sacnb.build(workload)
    baseline.step()
    for step in (0, workload.max_steps // 2, workload.max_steps):
        learner.global_step = baseline.global_step = step
        assert learner.step(2) == pytest.approx(baseline.step(2), rel=1e-4)
    torch.testing.assert_close(learner.state_dict()["Policy"], baseline.state_dict()["Policy"], atol=2e-5, rtol=0)


@pytest.mark.parametrize(("variant", "called"), [("jit_trace=update", "trace"), ("jit_script=update", "script")])
def test_the_graph_has_the_backward_passes_adam_and_the_soft_update(tiny, monkeypatch, variant, called):
    sacnb.why_not(tiny, variant)
    monkeypatch.setattr(torch.jit, called, spy := mock.Mock(wraps=getattr(torch.jit, called)))
    learner = sacnb.build(tiny, [variant, "batched_soft_update", "foreach_adam"])
    (graph,) = learner.graphs().values()
    assert learner.runner.stand_ins()["update"]._c.qualified_name
    assert any(len(call.args[0]._buffers) > 50 for call in spy.call_args_list if hasattr(call.args[0], "graph"))
    for operator in ("addmm", "tanh_backward", "addcdiv_", "_foreach_lerp_"):
        assert f"aten::{operator}(" in graph
    assert "prim::fork" not in graph


def test_discarded_gradients_and_repeated_passes_are_gone(tiny):
    workload = tiny.resized(continuous=0, normalize=False)
    lean = operators(workload, "no_wasted_gradients+no_wasted_passes")
    graph = sacnb.build(workload, "jit_trace=update").graphs()["update"]
    assert graph.count("aten::addmm(") == lean["addmm"] < operators(workload, "baseline")["addmm"]
    graph = sacnb.build(tiny, "jit_trace=update").graphs()["update"]
    assert graph.count("aten::mm(") == operators(tiny, "no_wasted_gradients")["mm"]


@pytest.mark.parametrize("variant", TORCHSCRIPT)
@pytest.mark.parametrize(("algorithm", "networks"), [("sac", 4), ("ppo", 2)])
def test_backward_passes_and_adam_steps_run_in_futures(tiny, variant, algorithm, networks):
    subject = Subject(tiny.resized(trainer_type=algorithm, hidden_units=128), f"{variant}+fork", sacnb.Method())
    subject.set_up()
    graph = subject.learner.runner.stand_ins()["update"].inlined_graph
    forks = [node.g("Subgraph") for node in graph.findAllNodes("prim::fork")]
    for fork in forks:
        torch._C._jit_pass_inline(fork)
    assert sum("sigmoid_backward" in str(fork) for fork in forks) >= networks
    assert sum("_fused_adam_" in str(fork) or "addcdiv_" in str(fork) for fork in forks) >= networks
    assert not any("PythonOp" in str(part) for part in (graph, *forks))
    assert Counter(span.thread for span in subject.timeline() if span.thread.startswith("fork")).total() > 100


def test_forks_give_the_same_bits_every_time(tiny):
    """A missing wait would let an Adam step overtake a backward pass that reads its weights."""
    workload = tiny.resized(hidden_units=128)
    learners = [sacnb.build(workload, variant) for variant in ("jit_trace=update", "jit_trace=update+fork")]
    assert learners[0].step(200) == learners[1].step(200)


@pytest.mark.windows
@pytest.mark.parametrize("attempt", [0, *(pytest.param(number, marks=pytest.mark.slow) for number in range(1, 4))])
def test_a_process_that_forked_exits_cleanly(attempt):
    program = "import sacnb; sacnb.build('PushBlock', 'jit_script=update+fork').step(3)"
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, encoding="utf-8")
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.slow
def test_profiling_forks_does_not_crash():
    program = (
        "import sacnb; from sacnb.lab.timing.host import Subject; "
        "subject = Subject(sacnb.load_workload('PushBlock'), 'jit_script=update+fork', sacnb.Method()); "
        "subject.set_up(); [subject.timeline() for _ in range(40)]; subject.profile(0)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0


@pytest.mark.slow
def test_a_capture_takes_little_more_memory_than_the_baseline():
    program = (
        "import sys, sacnb; from sacnb.lab.timing.machine import peak_memory_mb; "
        "workload = sacnb.load_workload('3DBall', trainer_type='ppo', observations=[[6], [20, 23]], batch_size=512); "
        "sacnb.build(workload, sys.argv[1]).step(4); print(peak_memory_mb())"
    )
    baseline, graph = (
        float(subprocess.check_output([sys.executable, "-c", program, variant]))
        for variant in ("baseline", "jit_trace=update")
    )
    assert graph < 1.3 * baseline


def test_another_batch_size_gets_its_own_graph(tiny):
    learner, baseline = sacnb.build(tiny, "jit_trace=update"), sacnb.build(tiny)
    for rows in (16, 5, 16):
        batch = baseline.sample().part(slice(rows))
        noise = torch.ones(rows, tiny.continuous)
        assert learner.update(batch, noise) == pytest.approx(baseline.update(batch, noise), rel=1e-4)
    assert list(learner.runner.captured) == [16, 5]


def test_a_failed_capture_leaves_the_state_as_it_was(tiny):
    learner = sacnb.build(tiny, sacnb.Plan(capture=mock.Mock(side_effect=KeyboardInterrupt)))
    before = learner.state_dict()
    with pytest.raises(KeyboardInterrupt):
        learner.step()
    after = learner.state_dict()
    torch.testing.assert_close(after["Policy"], before["Policy"], rtol=0, atol=0)
    assert not after["Optimizer:policy_optimizer"]["state"]


def test_a_strategy_that_reads_a_value_in_python_is_refused(tiny, catalogue):
    @sacnb.optimization
    def mine(plan):
        return plan.replace(soft_update=lambda targets, sources, tau: targets[0].sum().item())

    with pytest.raises(sacnb.RefusedError, match=r"as \.item\(\) does"):
        sacnb.build(tiny, "jit_trace=update+mine").step()


@pytest.mark.parametrize("traces", [False, True])
def test_writes_in_place_keep_their_order(traces):
    """Through views, lists and changes of shape, and between two equal reads."""
    state, result = torch.ones(2, 3), torch.zeros(3)

    def change():
        before = state.exp()
        torch._foreach_mul_([state[0]], 0.5)
        scratch = torch.zeros_like(state)
        scratch[1].add_(state[0])
        (state * 3).add_(1)  # unused
        return result.copy_((state.exp() - before + scratch).t_().sum(1))

    recording = simplify(record(change, {}))
    assert "mul.Tensor" not in recording.code
    graph = ToTorchScript(traces)(recording)
    state.fill_(2)
    expected = [change().clone() for _ in range(4)]
    state.fill_(2)
    torch.testing.assert_close([graph().clone() for _ in range(4)], expected)


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ("jit_trace=update+jit_script", "already covers every network"),
        ("jit_trace=update+jit_script=update", "only one of them"),
        ("jit_script=update+forward_threads", "fork runs its parts side by side"),
        ("jit_script=update+native", "native replaces the strategy capture"),
        ("compile=update+fork", "does not run forks|needs a C"),
    ],
)
def test_refusals(tiny, variant, reason):
    with pytest.raises(sacnb.RefusedError, match=reason):
        sacnb.build(tiny, variant)


def test_fast_takes_the_graph_where_native_cannot_run(tiny, monkeypatch, catalogue):
    with_goals = tiny.resized(goals=[0], hidden_units=64, batch_size=64)
    assert "jit_trace=update" not in resolve(tiny, "fast").parts
    assert "jit_trace=update" in resolve(with_goals, "fast").parts
    assert "lean_acting" in resolve(tiny, "fast+jit_script=update").parts
    monkeypatch.setattr(fast, "trainer_cores", lambda: 8)
    assert "fork" in resolve(with_goals, "fast").parts
    assert "fork" not in resolve(with_goals, "fast+jit_script").parts
    sacnb.optimization("Mine.", name="mine")(lambda plan: plan.replace(soft_update=print))
    assert not resolve(with_goals, "fast+mine").capture
    monkeypatch.delattr(torch.jit, "script")
    assert "branch_threads" in resolve(with_goals, "fast").parts


def test_fast_falls_back_from_a_graph_that_fails(tiny, monkeypatch):
    monkeypatch.setattr(ToTorchScript, "__call__", mock.Mock(side_effect=RuntimeError("no such operator")))
    learner = Verifier(tiny.resized(goals=[0]), 0).learner("fast", 16)
    assert not learner.plan.capture
    assert "jit_trace cannot run here: RuntimeError: no such operator" in " ".join(learner.notes)


def test_tune_tries_the_graphs():
    assert {"jit_trace=update", "jit_trace=update+fork", "compile=update"} <= set(tuning._moves())
