"""A large batch is checked at its full size, against a reference that has a small one."""

import pytest
import torch

import sacnb
from sacnb.core import check, repeated
from sacnb.core.errors import RefusedError
from sacnb.native.update import Update
from sacnb.optimizations.verify import Verifier


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(repeated, "MOST_BYTES", 1)
    monkeypatch.setattr(check, "MOST_BYTES_IN_MEMORY", 1)


@pytest.mark.parametrize("variant", [pytest.param("fast", marks=pytest.mark.windows), "jit_trace=update"])
@pytest.mark.parametrize("changes", [{}, {"trainer_type": "ppo", "memory_size": 4, "sequence_length": 2}])
def test_the_variant_runs_at_the_full_size_only(tiny, variant, changes):
    workload = tiny.resized(batch_size=24, normalize=True, **changes)
    verifier = Verifier(workload, 0)
    learner = verifier.learner(variant, 48)
    assert (verifier.checked.rows, verifier.checks_whole_batch) == (8, True)
    assert list(learner.runner._updates if variant == "fast" else learner.runner.captured) == [24]
    assert (len(learner.replay), learner.replay.capacity) == (0, 48)
    untouched = sacnb.Learner(workload, learner.plan, 0, 48)
    torch.testing.assert_close(learner.state_dict()["Policy"], untouched.state_dict()["Policy"], rtol=0, atol=0)


def test_an_error_in_the_later_rows_of_a_full_batch_is_found(tiny, monkeypatch):
    copy = Update.on_copy_of

    def with_stale_rows(update, *arguments):
        jobs = copy(update, *arguments)
        update._staged["obs/0"][16:] = 0
        return jobs

    monkeypatch.setattr(Update, "on_copy_of", with_stale_rows)
    with pytest.raises(RefusedError, match="differs from the baseline"):
        Verifier(tiny.resized(batch_size=24), 0).learner("native", 48)


def test_a_batch_size_without_a_divisor_is_checked_on_the_small_batch(tiny):
    verifier = Verifier(tiny.resized(batch_size=23), 0)
    learner = verifier.learner("fast", 48)
    assert (verifier.checked.rows, verifier.checks_whole_batch) == (8, False)
    learner.fill_replay(0)
    assert learner.step() == pytest.approx(sacnb.build(verifier.workload).step(), rel=1e-4)
