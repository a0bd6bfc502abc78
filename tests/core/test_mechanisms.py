"""Each toggle engages the mechanism that it is named after."""

import os
import threading
from collections import Counter
from functools import partial
from unittest import mock

import cloudpickle
import numpy as np
import psutil
import pytest
import torch
from made_up import needs_fused_adam
from probing import all_rows, operators, threads_by_phase

import sacnb
from sacnb.core.plan import Caution
from sacnb.core.rows import synthetic_rows
from sacnb.core.strategies import Task
from sacnb.optimizations import graphs, lean
from sacnb.optimizations.catalogue import CATALOGUE, FORKS, THREADS
from sacnb.optimizations.threads import busy_threads
from sacnb.optimizations.variants import resolve, variant_name

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def test_baseline_does_the_work_of_mlagents(tiny):
    sac = sacnb.build(tiny)
    with sac.clock.recording() as spans:
        sac.step()
    phases = Counter(span.phase for span in spans)
    assert [phases[name] for name in ("policy forward", "Q forward", "V forward", "target")] == [1, 4, 1, 1]
    assert sum(count for name, count in phases.items() if "backward" in name) == 3
    assert isinstance(sac.replay.fields["obs/0"], list)


@pytest.mark.parametrize("wrapper", ["jit_trace", "jit_script"])
def test_scopes_and_fork_nodes(tiny, wrapper):
    assert list(sacnb.build(tiny, f"{wrapper}=policy").graphs()) == ["policy"]
    assert list(sacnb.build(tiny, f"{wrapper}=q").graphs()) == [f"Q pass {n}" for n in (1, 2, 3, 4)]
    assert not any("prim::fork" in graph for graph in sacnb.build(tiny, wrapper).graphs().values())
    assert sacnb.build(tiny, [wrapper, "fork"]).graphs()["Q pass 1"].count("= prim::fork") == 4


@pytest.mark.parametrize("variant", ["fork", "fork+jit_script=policy"])
def test_fork_outside_a_graph_says_that_it_is_serial(tiny, variant):
    with pytest.warns(sacnb.SacnbWarning, match="serially"):
        sacnb.build(tiny, variant)


@pytest.mark.parametrize(
    ("variant", "count"),
    [("threads=3", 3), ("lanes=4", 4), ("lanes=2+threads=2", 4), ("branch_threads+threads=2", 8)]
    + [("interop_threads=5", 5), ("threads=2", 0), ("lanes=2", 0), ("branch_threads", 0)],
)
def test_more_threads_than_cores_are_remarked(tiny, monkeypatch, variant, count):
    monkeypatch.setattr("sacnb.optimizations.threads.available_cores", lambda: 2)
    said = [note for note in resolve(tiny, variant).notes if isinstance(note, Caution)]
    assert said == [f"It asks for {count} threads with 2 usable cores, so they wait for each other."] * bool(count)


def test_threads_are_distinct(tiny):
    assert all(len(names) == 1 for names in threads_by_phase(sacnb.build(tiny)).values())
    assert len(threads_by_phase(sacnb.build(tiny, "forward_threads"))["Q forward"]) == 4
    backward = threads_by_phase(sacnb.build(tiny, "backward_threads"))
    assert len(set().union(*(names for phase, names in backward.items() if "backward" in phase))) == 3
    assert len(threads_by_phase(sacnb.build(tiny, "branch_threads"))["value backward + step"]) == 3
    assert len(threads_by_phase(sacnb.build(tiny, "lanes=3"))["fused passes"]) == 3


def test_each_thread_has_its_own_grad_mode_and_errors_come_back():
    def probe():
        return threading.get_ident(), torch.is_grad_enabled()

    idents, modes = zip(*sacnb.run_on_threads([Task(probe, mode) for mode in (True, False, True)]), strict=True)
    assert len(set(idents)) == 3
    assert modes == (True, False, True)
    with pytest.raises(ZeroDivisionError):
        sacnb.run_on_threads([probe, lambda: 1 / 0])


@pytest.mark.parametrize(
    ("variant", "operator"),
    [
        pytest.param("fused_adam", "_fused_adam_", marks=needs_fused_adam),
        ("foreach_adam", "_foreach_addcdiv_"),
        ("batched_soft_update", "_foreach_lerp_"),
        ("fused_activations", "silu"),
    ],
)
def test_operator_appears(tiny, variant, operator):
    assert operators(tiny, variant)[operator] > 0 == operators(tiny, "baseline")[operator]


@pytest.mark.parametrize(
    ("variant", "changes", "operator"),
    [
        ("shared_normalizer", {}, "clamp"),
        ("no_wasted_gradients", {}, "mm"),
        ("no_wasted_passes", {"continuous": 0}, "addmm"),
        ("no_wasted_passes", {"observations": [[1, 20, 20]]}, "convolution"),
    ],
)
def test_work_is_saved(tiny, variant, changes, operator):
    workload = tiny.resized(**changes)
    assert operators(workload, variant)[operator] < operators(workload, "baseline")[operator]


def test_acting_paths(tiny):
    def act(sac):
        sac.act([np.zeros((3, 5), np.float32)])

    assert operators(tiny, "baseline", act)["log"] > 0 == operators(tiny, "lean_acting", act)["log"]
    assert not operators(tiny, "native", act)
    assert "addmm" not in operators(tiny, "native")
    recurrent = tiny.resized(memory_size=4, sequence_length=4)
    assert not operators(recurrent, "fast", act)
    assert not operators(recurrent, "fast")


def test_settings_take_effect(tiny):
    sac = sacnb.build(tiny, "threads=2", dtype="float64")
    sacnb.build(tiny, threads=1)
    sac.step()
    assert torch.get_num_threads() == 2
    assert sac.state_dict()["Policy"]["action_model._continuous_distribution.mu.bias"].dtype == torch.float64


def test_images_are_bytes_only_while_that_is_lossless(tiny):
    workload = tiny.resized(observations=[[2, 20, 21]])
    replay = sacnb.build(workload, "compact_images", capacity=8).replay
    pixels, floats = (synthetic_rows(workload, 4, np.random.default_rng(seed)) for seed in (0, 1))
    floats["obs/0"] += np.float32(1e-4)
    replay.add(pixels)
    assert replay.fields["obs/0"][0].dtype == np.uint8
    assert (
        replay.to_batch(replay.read(replay.draw(np.random.default_rng(0))))
        .obs[0]
        .is_contiguous(memory_format=torch.channels_last)
    )
    replay.add(floats)
    assert np.array_equal(all_rows(replay)["obs/0"], np.concatenate([pixels["obs/0"], floats["obs/0"]]))


def pretend_cores(monkeypatch, physical, logical):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(logical)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical)
    monkeypatch.setattr("sacnb.core.threads.Path", mock.Mock(side_effect=OSError))  # no container's quota


@pytest.mark.parametrize("trainer_type", ["sac", "ppo"])
@pytest.mark.parametrize("encoder", ["simple", "resnet"])
@pytest.mark.parametrize("hyperthreads", [1, 2])
@pytest.mark.parametrize(("cores", "most"), [(4, 3), (6, 4), (8, 6), (16, 8), (32, 8)])
def test_fast_leaves_unity_its_cores(monkeypatch, trainer_type, encoder, hyperthreads, cores, most):
    pretend_cores(monkeypatch, cores, cores * hyperthreads)
    workload = sacnb.load_workload("GridWorld", trainer_type=trainer_type, vis_encode_type=encoder, batch_size=256)
    plan = resolve(workload, "fast")
    assert most / 2 < busy_threads(plan, workload) <= most
    assert not [note for note in plan.notes if isinstance(note, Caution)]


def test_a_count_is_always_in_the_name(tiny, result):
    count = CATALOGUE["lanes"].option.default
    assert variant_name("lanes") == variant_name(f"lanes={count}") == f"lanes={count}"
    assert f"lanes={count}" in resolve(tiny, "lanes").parts
    result.variants[1].name = result.variants[1].label = f"lanes={count}"
    assert result["lanes"] is result.variants[1]


def test_nested_jobs_all_run_at_once():
    everyone = threading.Barrier(4, timeout=10)
    inner = partial(sacnb.run_on_threads, [everyone.wait, everyone.wait])
    assert sorted(sum(sacnb.run_on_threads([inner, inner]), [])) == [0, 1, 2, 3]


def test_fast_follows_shapes_and_cores(monkeypatch):
    def parts(preset, cores, variant="fast", **changes):
        pretend_cores(monkeypatch, cores, cores)
        return {part.partition("=")[0] for part in resolve(sacnb.load_workload(preset, **changes), variant).parts}

    assert {"native", "lanes"} & parts("3DBall", 8) == {"native"}
    assert "lanes" in parts("3DBall", 8, hidden_units=512, batch_size=256)
    assert "lanes" not in parts("Walker", 1)
    assert {"compact_images", "native", "lanes"} <= parts("GridWorld", 2, trainer_type="ppo")
    assert {"compact_images", "native", "lanes"} <= parts("GridWorld", 2, vis_encode_type="resnet")
    assert {"native", "lanes"} <= parts("3DBall", 2, observations=[[20, 23]], batch_size=16)
    assert {"compact_images", "branch_threads"} <= parts("GridWorld", 2, goals=[0])
    assert {"jit_trace", "fork"} <= parts("3DBall", 2, goals=[0])
    assert {"native", "fused_activations", "jit_script"} & parts("3DBall", 2, "fast+jit_script") == {
        "fused_activations",
        "jit_script",
    }


@pytest.mark.parametrize(
    ("processor", "variant", "tiles"),
    [("AVX2", "fast", True), ("AVX512", "fast+threads=1", True), ("DEFAULT", "fast", False)]
    + [("AVX2", "fast+threads=2", False), ("AVX2", "fast+products=blas", False), ("DEFAULT", "fast+products", True)],
)
def test_fast_takes_tiles_where_they_were_measured(tiny, monkeypatch, processor, variant, tiles):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: processor)
    assert (plan := resolve(tiny, variant)).tiles == tiles
    assert "native" in plan.parts


def test_fast_says_when_it_has_no_fused_adam(tiny, monkeypatch):
    monkeypatch.setattr(lean, "no_fused_adam_on_cpu", lambda: "no fused Adam here")
    plan = resolve(tiny.resized(goals=[0]), "fast")
    assert "foreach_adam" in plan.parts
    assert "no fused Adam here" in plan.notes[0]


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ("jit_trace+jit_script", "only one of them"),
        ("native+fork", "native replaces the strategy q_passes"),
        pytest.param("fused_adam+foreach_adam", "both decide the optimizer's step", marks=needs_fused_adam),
        ("forward_threads+branch_threads", "both decide how independent forward passes run"),
        ("lean_acting+jit_trace=q", "does not call the wrapped policy"),
        ("native+lean_acting", "native replaces the strategy lean_acting"),
        ("products+threads=2", "a tile runs on one thread"),
        ("native+dtype=float64", "not float64"),
        ("compact_images", "no images"),
        ("jit_scirpt", "did you mean 'jit_script'"),
        ("threads", "write threads=1..256"),
        ("threads=0", "write threads=1..256"),
        ("threads=1+threads=2", "twice"),
        ("fork=2", "no value"),
    ],
)
def test_refusals_give_the_reason(tiny, variant, reason):
    with pytest.raises(sacnb.RefusedError, match=reason):
        sacnb.build(tiny, variant)


def test_a_users_strategy_is_never_ignored_by_native(tiny, catalogue):
    calls = []
    sacnb.optimization("Counts.", name="mine")(lambda plan: plan.replace(soft_update=lambda *_: calls.append(1)))
    assert "has no effect" in sacnb.why_not(tiny, "native+mine")
    sacnb.build(tiny, "fast+mine").step()
    assert calls == [1]
    with pytest.raises(sacnb.RefusedError, match="built-in"):
        sacnb.optimization("Taken.", name="fork")(lambda plan: plan)


def test_an_engine_refuses_a_plan_that_it_would_not_follow(tiny):
    plan = sacnb.build(tiny, "fast").plan
    with pytest.raises(sacnb.RefusedError, match="native ignores this plan's soft_update"):
        sacnb.build(tiny, plan.replace(soft_update=lambda *_: None))
    with pytest.raises(sacnb.RefusedError, match="not float64"):
        sacnb.build(tiny, plan.replace(dtype=torch.float64))


def test_each_optimization_changes_what_it_declares(catalogue):
    for entry in catalogue.values():
        if not entry.is_setting and hasattr(entry, "apply"):
            plan = entry.applied(
                sacnb.Plan(threads_are_chosen=True), entry.option and entry.option.parse(entry.option.default)
            )
            changed = {name for name, *_ in plan.differences()}
            assert changed == {*entry.replaces, *entry.uses} - {THREADS, FORKS}, entry.name


def test_a_users_optimization_can_include_a_recipe(tiny, catalogue):
    sacnb.optimization("Mine.", name="mine", includes=("fast",))(lambda plan: plan)
    assert {"native", "mine"} <= set(resolve(tiny, "mine").parts)


class Wrapper:
    def __init__(self, plan):
        self.plan = plan

    def wrap(self, *arguments):
        return self.plan.wrap(*arguments)


def test_mentioning_the_earlier_strategy_is_not_calling_it(tiny, catalogue):
    @sacnb.optimization
    def mine(plan):
        return plan.replace(wrap=lambda module, role, example: module if plan.wrap else None)

    assert "both decide what runs in place of a network" in sacnb.why_not(tiny, "jit_script+mine")


def test_a_strategy_that_cannot_reach_the_earlier_one_is_refused_without_running(tiny, catalogue):
    crash = mock.Mock()
    define("mine", soft_update=crash)
    assert sacnb.why_not(tiny, "batched_soft_update+mine")
    crash.assert_not_called()


def define(name, **strategies):
    sacnb.optimization("Mine.", name=name)(lambda plan: plan.replace(**strategies))


@pytest.mark.parametrize(
    ("other", "strategies", "reason"),
    [
        ("jit_script", {"wrap": lambda module, role, example: module}, "both decide what runs in place of a network"),
        ("earlier", {"soft_update": lambda *_: None}, "both decide the target network's update"),
        ("fused_activations", {"edits": (print,)}, "both decide changes to the new networks"),
        ("threads=1", {"threads": 2}, "both decide threads inside an operator"),
        ("lean_acting", {"wrap": lambda module, role, example: module}, "does not call the wrapped policy"),
    ],
)
def test_a_users_optimization_never_undoes_another_part(tiny, catalogue, other, strategies, reason):
    define("earlier", soft_update=lambda *_: None)
    define("mine", **strategies)
    assert reason in sacnb.why_not(tiny, [other, "mine"])
    assert reason in sacnb.why_not(tiny, ["mine", other])


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: plan.replace(wrap=lambda *arguments: plan.wrap(*arguments)),
        lambda plan: plan.replace(wrap=lambda *arguments, inner=plan.wrap: inner(*arguments)),
        lambda plan: plan.replace(wrap=partial(lambda inner, *arguments: inner(*arguments), plan.wrap)),
        lambda plan: plan.replace(wrap=Wrapper(plan).wrap),
        lambda plan: plan.replace(wrap=lambda *arguments, kept={1: [plan]}: kept[1][0].wrap(*arguments)),
        lambda plan: plan.replace(edits=(*plan.edits, id)),
    ],
)
def test_a_users_optimization_may_build_on_another_part(tiny, catalogue, change):
    sacnb.optimization("Mine.", name="mine")(change)
    assert "aten::silu" in sacnb.build(tiny, "fused_activations+jit_script+mine").graphs()["policy"]


def test_fast_says_what_it_leaves_out_and_keeps_what_it_can(tiny, catalogue):
    define("mine", soft_update=lambda *_: None)
    sac = resolve(tiny, "fast+mine")
    assert {"native", "batched_soft_update"}.isdisjoint(sac.parts)
    assert "fast leaves out native" in sac.notes[0]
    assert "the target network's update" in sac.notes[0]
    assert not any("leaves out" in note for note in resolve(tiny, "fast").notes)
    with pytest.warns(sacnb.SacnbWarning, match="never called"):
        assert "native" in sacnb.build(tiny.resized(trainer_type="ppo"), "fast+mine").parts


def test_the_decorator_works_without_brackets(tiny, catalogue):
    @sacnb.optimization
    def mine(plan):
        """Act lean."""
        return plan.replace(lean_acting=True)

    assert catalogue["mine"].summary == "Act lean."
    assert resolve(tiny, "mine").lean_acting


@pytest.mark.parametrize(
    ("details", "nearest"),
    [
        ({"replaces": ["soft_updat"]}, "soft_update"),
        ({"uses": "wrapp"}, "wrap"),
        ({"forbids": {"adams": "no"}}, "adam"),
        ({"includes": ["fsat"]}, "fast"),
        ({"replace": ["wrap"]}, "replaces"),
    ],
)
def test_a_misspelt_declaration_is_refused(details, nearest):
    with pytest.raises(sacnb.RefusedError, match=f"did you mean '{nearest}'"):
        sacnb.optimization("Mine.", **details)


def test_missing_tools_are_named(tiny, monkeypatch):
    monkeypatch.setattr(graphs.shutil, "which", lambda name: None)
    monkeypatch.delattr(torch.jit, "script")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "C++ compiler" in sacnb.why_not(tiny, "compile")
    assert "no TorchScript" in sacnb.why_not(tiny, "jit_trace")
    assert "CUDA" in sacnb.why_not(tiny, "device=cuda")
    assert "CUDA" in sacnb.why_not(tiny, "cuda_graphs")
    assert sacnb.why_not(tiny, "fast") is None


@pytest.mark.parametrize("broken", ["script", "trace", "fork", "wait"])
def test_a_broken_torchscript_is_a_reason_and_no_raw_error(tiny, monkeypatch, broken):
    monkeypatch.setattr(torch.jit, broken, mock.Mock(side_effect=RuntimeError("it was removed")))
    for variant in ("jit_script", "jit_trace", "fork"):
        with pytest.raises(sacnb.RefusedError, match="TorchScript does not work .*it was removed"):
            sacnb.build(tiny, variant)
    assert sacnb.verify(tiny, "fast")


def test_including_an_undecorated_function_is_refused():
    def undecorated(plan):
        return plan

    with pytest.raises(sacnb.RefusedError, match="undecorated.*is not an optimization"):
        sacnb.optimization("Mine.", includes=(undecorated, "fork"))


def test_an_optimization_that_uses_the_package_can_be_sent_to_a_worker():
    assert cloudpickle.loads(cloudpickle.dumps(lambda: sacnb))() is sacnb
