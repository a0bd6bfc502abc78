"""The CUDA paths. Without a GPU, tests/core/test_devices.py runs this file on the pretend one."""

from unittest import mock

import pytest
import torch
from made_up import EVERYTHING

import sacnb
from sacnb.core.check import check, record_reference
from sacnb.optimizations.variants import resolve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU, or tests/support/pretend_gpu.py")


@pytest.mark.parametrize("variant", ["device=cuda", "device=cuda+cuda_graphs", "fast+device=cuda"])
@pytest.mark.parametrize("changes", [{}, EVERYTHING, {"trainer_type": "ppo"}])
def test_it_matches_the_baseline(tiny, variant, changes):
    assert sacnb.verify(tiny.resized(**changes), variant).problem is None


@pytest.mark.windows
def test_a_grey_camera_keeps_its_graph(tiny):
    """Its weight has a dimension of size 1, whose stride torch 2.2's fused Adam compares with the gradient's."""
    workload = tiny.resized(observations=[[1, 20, 20]], trainer_type="ppo")
    assert sacnb.verify(workload, "device=cuda+cuda_graphs+compact_images").problem is None


@pytest.mark.windows
def test_one_capture_in_full_float32_serves_every_update(tiny, monkeypatch):
    captures = []
    capture = torch.cuda.graph

    def watched(graph, capture_error_mode):
        captures.append((capture_error_mode, torch.backends.cudnn.allow_tf32))
        return capture(graph, capture_error_mode=capture_error_mode)

    monkeypatch.setattr(torch.cuda, "graph", watched)
    learner, baseline = sacnb.build(tiny, "fast+device=cuda"), sacnb.build(tiny)
    assert all(weight.is_cuda for weight in learner.networks.parameters())
    assert learner.step() == pytest.approx(baseline.step(), rel=1e-4)
    learner.runner.run = mock.Mock(side_effect=AssertionError("it ran in Python"))
    assert learner.step(3) == pytest.approx(baseline.step(3), rel=1e-4)
    assert captures == [("thread_local", False)]
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("variant", ["jit_trace=update", "jit_script=update+fork", "jit_script=update+cuda_graphs"])
@pytest.mark.parametrize("changes", [{}, EVERYTHING | {"trainer_type": "ppo"}])
def test_the_whole_graph_runs_on_the_gpu(tiny, variant, changes):
    assert sacnb.verify(tiny.resized(**changes), f"{variant}+device=cuda").problem is None


@pytest.mark.parametrize("changes", [{}, {"memory_size": 4, "sequence_length": 4, "trainer_type": "ppo"}])
def test_a_cuda_graph_replays_the_compiled_update(tiny, monkeypatch, changes):
    if torch.version.cuda is None:  # the compiler's GPU kernels need a real GPU
        monkeypatch.setattr(torch, "compile", lambda graph, **options: graph)
    calls = []
    compile_graph = torch.compile

    def counting_compile(graph, **options):
        compiled = compile_graph(graph, **options)
        return lambda: calls.append(compiled())

    monkeypatch.setattr(torch, "compile", counting_compile)
    workload = tiny.resized(**changes)
    learner = sacnb.build(workload, "fast+compile=update+device=cuda")
    assert {"cuda_graphs", "compile=update"} <= set(learner.parts)
    learner.step()
    assert calls
    calls.clear()
    assert check(learner, record_reference(sacnb.build(workload))).problem is None
    assert not calls


def test_fast_traces_the_update_if_it_cannot_capture_a_cuda_graph(tiny):
    assert "jit_trace=update" not in resolve(tiny, "fast+device=cuda").parts
    assert "jit_trace=update" in resolve(tiny, "fast+device=cuda", {"cuda_graphs": "another thread trains"}).parts
