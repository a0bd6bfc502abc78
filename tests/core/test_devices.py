"""Devices and precision. The CUDA paths run in a process of their own, on a real GPU or else on the pretend one."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from made_up import EVERYTHING
from places import PRETEND_GPU, ROOT

import sacnb
from sacnb.core import check as equivalence
from sacnb.lab.timing import host


@pytest.mark.parametrize(
    "selection",
    [pytest.param("windows", marks=pytest.mark.windows), pytest.param("not windows", marks=pytest.mark.slow)],
)
def test_on_a_gpu(selection):
    words = [sys.executable, PRETEND_GPU, "pytest", "-q", "-p", "no:cacheprovider", "-m", selection, "tests/gpu"]
    finished = subprocess.run(words, cwd=ROOT, capture_output=True, encoding="utf-8", errors="replace")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "skipped" not in finished.stdout


def test_a_cpu_learner_ignores_the_default_device(tiny):
    """ML-Agents makes CUDA the default wherever there is a GPU."""
    with torch.device("meta"):
        for workload in (tiny, tiny.resized(**EVERYTHING)):
            reference = equivalence.record_reference(sacnb.build(workload))
            assert equivalence.check(sacnb.build(workload, "fast"), reference).problem is None


def test_the_clock_waits_for_the_device(tiny, monkeypatch):
    subject = host.Subject(tiny, "baseline", sacnb.Method())
    subject.set_up()
    events = []
    subject.learner.plan = subject.learner.plan.replace(device="cuda")
    subject.call = lambda: events.append("call")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append("wait"))
    monkeypatch.setattr(host, "time", mock.Mock(perf_counter=lambda: events.append("clock") or 0))
    subject.time_once()
    assert events == ["wait", "clock", "call", "wait", "clock"]


def test_the_check_runs_without_tf32_on_both_sides_and_restores_it(tiny, request):
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    seen = set()

    def watching(*arguments):
        seen.add((torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32))
        sacnb.Plan.soft_update(*arguments)

    learner = sacnb.build(tiny, sacnb.Plan(soft_update=watching))
    assert equivalence.check(learner, equivalence.record_reference(learner))
    assert seen == {(False, False)}
    assert torch.backends.cuda.matmul.allow_tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_trace_does_not_fix_tf32_for_its_convolutions(tiny):
    """On a real GPU, a trace with TF32 fails the check on GridWorld."""
    graph = sacnb.build(tiny.resized(observations=[[1, 20, 20]]), "jit_trace").runner.stand_ins()["V"].inlined_graph
    assert {list(node.inputs())[-1].toIValue() for node in graph.findAllNodes("aten::_convolution")} == {False}
