"""The CUDA paths: for real where there is a GPU, and with fake tensors or a stand-in graph everywhere."""

from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
from made_up import needs_fused_adam
from torch._subclasses.fake_tensor import FakeTensorMode

import sacnb
from sacnb.core import check as equivalence
from sacnb.core.learner import Learner
from sacnb.core.optimizations.catalogue import CATALOGUE
from sacnb.core.optimizations.variants import resolve
from sacnb.core.rows import synthetic_rows
from sacnb.lab.timing import host

EVERYTHING = {"observations": [[5], [1, 20, 20], [3, 2]], "goals": [0], "memory_size": 4, "sequence_length": 4}


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch cannot make fake tensors on the meta device")
@pytest.mark.parametrize("variant", ["fused_adam", "fast+threads=1"])
def test_every_tensor_is_on_the_chosen_device(tiny, variant):
    """Fake tensors refuse to mix devices, as CUDA does. Autograd needs a real backend, so `meta` is the other one."""
    workload = tiny.resized(**EVERYTHING)
    sac = Learner(workload, resolve(workload, variant).replace(device="meta"), 0, 32)
    rows = synthetic_rows(workload, 32, np.random.default_rng(0))
    sac.replay.add(rows)
    batch = sac.replay.to_batch(sac.replay.read(sac.replay.draw(sac.random)))
    noise = torch.zeros(16, 2, device="meta")
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert sac.runner.run(batch, noise, [1e-3]).device.type == "meta"
        batch.dones = torch.zeros(16, device="cpu")
        with pytest.raises(RuntimeError, match="[Dd]evice"):
            sac.runner.run(batch, noise, [1e-3])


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


@needs_fused_adam
def test_capturing_leaves_no_mark_and_replays_new_batches(tiny, monkeypatch):
    """The stand-in graph repeats the captured call on the captured tensors, which is what a real one promises."""
    sac = Learner(
        tiny, resolve(tiny, "fused_adam").replace(engine=CATALOGUE["cuda_graphs"].engine), 0, tiny.replay_rows
    )
    sac.fill_replay(0)

    run = sac.runner.run
    last_call = {}

    def recorded_run(*inputs):
        last_call.update(inputs=inputs, statistics=run(*inputs))
        return last_call["statistics"]

    def replay():
        last_call["statistics"].copy_(run(*last_call["inputs"]))

    sac.runner.run = recorded_run
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: mock.Mock(replay=replay))
    for name in ("Stream", "current_stream"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    captures = []

    def capture(graph, capture_error_mode):
        captures.append((capture_error_mode, torch.backends.cudnn.allow_tf32))
        return nullcontext()

    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    sac.step()  # with torch's own TF32, before the check and after it
    assert equivalence.check(sac, equivalence.record_reference(sacnb.build(tiny))).problem is None
    sac.step()
    assert captures == [("thread_local", False)]
    assert torch.backends.cudnn.allow_tf32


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


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("variant", ["device=cuda", "device=cuda+cuda_graphs", "fast+device=cuda"])
@pytest.mark.parametrize("changes", [{}, EVERYTHING])
def test_on_a_real_gpu(tiny, variant, changes):
    workload = tiny.resized(**changes)
    reference = equivalence.record_reference(sacnb.build(workload))
    assert equivalence.check(sacnb.build(workload, variant), reference).problem is None
