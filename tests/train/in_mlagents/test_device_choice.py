"""The choice between the CPU and a GPU. Without a GPU, the candidates run on the CPU and get made-up timings."""

import pytest

pytest.importorskip("mlagents.trainers", reason="needs ML-Agents; test_plugin.py runs it in such an environment")

import torch
from whole_runs import Run, behavior

import sacnb
from sacnb.core.optimizations.variants import resolve
from sacnb.train.plugin import stock as checks


@pytest.fixture
def timings(monkeypatch, caplog):
    """Seconds by candidate. A variant with device=cuda runs as `tensor_replay`, which tells it apart."""
    caplog.set_level("INFO")
    made_up = {}
    real_learner = checks.Verifier.learner
    real_seconds = checks.seconds_per_step

    def learner(verifier, variant, *rest):
        if made_up.get(variant) == "fails":
            raise MemoryError("the GPU is full")
        return real_learner(verifier, "tensor_replay" if "cuda" in variant else variant, *rest)

    def seconds(update, *rest):
        assert real_seconds(update, *rest) > 0
        if not isinstance(timed := update.func.__self__, sacnb.Learner):
            return made_up["ML-Agents on cuda"]
        return made_up["fast+device=cuda" if timed.parts == ("tensor_replay",) else "fast+device=cpu"]

    monkeypatch.setattr(checks, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(checks, "seconds_per_step", seconds)
    monkeypatch.setattr(checks.Verifier, "learner", learner)
    monkeypatch.setattr(checks, "resolve", lambda workload, variant: resolve(workload, "baseline"))
    return made_up


def trained_with(folder, *flags, **settings):
    run = Run(folder).learn({"behaviors": {"Ball": behavior(steps=150, **settings)}}, *flags)
    return sacnb.inspect_file(run.results)["trained_with"]["behaviors"]["Ball"]


@pytest.mark.parametrize("trainer", ["sacnb", "sacnb_ppo"])
@pytest.mark.parametrize(
    ("cpu", "cuda", "stock", "winner"),
    [(1, 2, 3, "native"), (3, 1, 2, "tensor_replay"), (2, 3, 1, "stock"), (2, "fails", 3, "native")],
)
def test_the_fastest_candidate_trains(tmp_path, caplog, timings, trainer, cpu, cuda, stock, winner):
    timings |= {"fast+device=cpu": cpu, "fast+device=cuda": cuda, "ML-Agents on cuda": stock}
    record = trained_with(tmp_path, trainer=trainer, memory={"memory_size": 4, "sequence_length": 4})
    assert winner in record["update"].split("+") if winner == "native" else record["update"] == winner
    assert not record["fell_back"]
    for text in (caplog.text, record["reason"]):
        assert f"ML-Agents on cuda {stock},000 ms" in text
        assert ("the GPU is full" in text) == (cuda == "fails")


def test_a_named_device_is_taken_without_a_timing(tmp_path, timings):
    assert trained_with(tmp_path / "a", "--torch-device", "cpu:0")["update"] == "tensor_replay"  # it poses as cuda
    assert "native" in trained_with(tmp_path / "b", hyperparameters={"optimizations": "fast+device=cpu"})["update"]


def test_a_device_that_sacnb_lacks_keeps_the_stock_update(monkeypatch):
    monkeypatch.setattr(checks, "default_device", lambda: torch.device("mps"))
    with pytest.raises(sacnb.RefusedError, match="no update for the device mps"):
        checks.variants_to_try("fast", run_names_device=True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_the_choice_on_a_real_gpu(tmp_path):
    named = trained_with(tmp_path / "a", "--torch-device", "cuda")
    assert (named["device"], named["fell_back"]) == ("cuda", False)
    assert "failed" not in trained_with(tmp_path / "b")["reason"]
