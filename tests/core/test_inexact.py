"""Optimizations that change the maths on purpose."""

import json

import pytest
import torch
from made_up import measurement
from probing import Operators

import sacnb
from sacnb.lab.timing import tuning
from sacnb.lab.timing.advice import plugin_lines
from sacnb.lab.timing.result import conclusion, csv_rows
from sacnb.lab.timing.sweeps import Sweep
from sacnb.optimizations.variants import resolve
from sacnb.optimizations.verify import Verifier

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def define(name, exact=False, **strategies):
    sacnb.optimization("Mine.", name=name, exact=exact)(lambda plan: plan.replace(**strategies))


def test_bfloat16_multiplies_in_bfloat16_and_keeps_the_state_in_float32(tiny):
    class Products(Operators):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.__name__.split(".")[0] in ("convolution", "mm") and args[0].shape[-1] > 3:
                self.counts[function.__name__, args[0].dtype] += 1
            return function(*args, **(kwargs or {}))

    learner = sacnb.build(tiny.resized(observations=[[5], [1, 20, 20]], branches=[]), "bfloat16")
    with Products() as seen:
        learner.step()
    assert set(seen.counts) == {("convolution.default", torch.bfloat16), ("mm.default", torch.bfloat16)}
    state = [tensor for group in learner.groups for tensor in group.parameters + group.means + group.squares]
    assert {tensor.dtype for tensor in state} == {torch.float32}


@pytest.mark.parametrize("variant", ["bfloat16", "bfloat16+jit_script", "bfloat16+jit_script=update", "fast+bfloat16"])
def test_it_is_never_equivalent_and_says_how_far_it_differs(tiny, variant):
    check = sacnb.verify(tiny, variant)
    assert not check
    assert check.problem is None
    assert 2e-4 < check.errors["statistics"] < 0.1
    assert "changes the maths on purpose" in str(check)


def test_it_must_still_be_finite(tiny, catalogue):
    define("broken", soft_update=lambda targets, sources, tau: targets[0].fill_(float("nan")))
    assert "not finite" in sacnb.verify(tiny, "broken").problem
    with pytest.raises(sacnb.RefusedError, match="not finite"):
        sacnb.train(sacnb.BallBalance(), tiny, "broken", steps=100)


def test_other_losses_learn_through_q2(tiny):
    def on_q2(compute, values, **inputs):
        return compute(values=values._replace(q1_sampled=values.q2_sampled), **inputs)

    workload = tiny.resized(branches=[], init_entcoef=0)
    for variant in ("baseline", "no_wasted_passes", "jit_script+fork", "jit_trace=update"):
        learner = sacnb.build(workload, resolve(workload, variant).replace(losses=on_q2))
        learner.step()
        assert learner.groups[0].means[0].abs().max() > 1e-6, variant


def test_it_trains_and_its_other_parts_are_still_checked(tiny, catalogue):
    with pytest.warns(sacnb.SacnbWarning, match="bfloat16 changes the maths. Beside the baseline, .* statistics"):
        training = sacnb.train(sacnb.BallBalance(), tiny, "bfloat16", steps=200)
    assert training.updates > 0
    assert str(training).startswith("bfloat16 (changes the maths)")
    define("wrong", exact=True, soft_update=lambda *_: None)
    with pytest.raises(sacnb.RefusedError, match="weights differ"):
        Verifier(tiny, 0).learner("bfloat16+wrong", 16)


def test_fast_and_tune_never_pick_it(tiny, catalogue):
    define("mine", lean_acting=True)
    sacnb.optimization("Holds it.", name="holder", includes=["mine"])(lambda plan: plan)
    assert {"bfloat16", "mine", "holder"}.isdisjoint(tuning._moves())
    assert resolve(tiny.resized(goals=[0]), "fast").exact
    assert not resolve(tiny, "holder").exact


def test_a_result_times_it_and_never_ranks_it(result, tmp_path):
    result.variants.append(rough := measurement("bfloat16", 0.0005))
    vars(rough).update(equivalent=False, exact=False, check_errors={"statistics": 0.013})
    loaded = sacnb.load_result(result.save(tmp_path / "r.json"))
    assert "The fastest verified variant is fast," in conclusion(loaded)
    assert "optimizations: [fast]" in plugin_lines(loaded)
    assert "changes the maths; faster" in str(loaded)
    assert "statistics 1.3%" in " ".join(str(loaded).split())
    for saved in (json.loads(loaded.to_json())["variants"][-1], csv_rows(loaded)[-1]):
        assert (saved["speedup"], saved["equivalent"], saved["exact"]) == (pytest.approx(16), False, False)
    alone = loaded.without(["fast", "fork", "wrong"])
    assert conclusion(alone) == "No variant is ranked, because bfloat16 changes the maths."
    assert not plugin_lines(alone)
    sweep = Sweep({}, {"batch_size": [8]}, ["bfloat16"], [({"batch_size": 8}, alone)])
    assert "bfloat16 (changes the maths) is faster at 1 points" in str(sweep)


@pytest.mark.slow
def test_a_worker_times_it(tiny):
    result = sacnb.bench(tiny, ["bfloat16"], rounds=3, seconds=0.01)
    assert result.speedup("bfloat16")
    assert (result["bfloat16"].equivalent, result["bfloat16"].failed) == (False, False)
    assert "verified" not in " ".join(line for line in str(result).splitlines() if "bfloat16" in line)


def test_an_adam_with_state_of_its_own_is_told_so(tiny):
    def adam(group):
        optimizer = torch.optim.Adam(group.parameters, lr=tiny.learning_rate)
        return lambda rate: optimizer.step()

    assert "it must live in the group" in sacnb.verify(tiny, sacnb.Plan(adam=adam)).problem
