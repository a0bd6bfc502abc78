"""Every way of running the update, against what real ML-Agents 1.1.0 computed."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import yaml
from places import ROOT, SHARED
from recordings import cases

import sacnb
from sacnb.optimizations.catalogue import CATALOGUE

RECORDINGS = ROOT / "tests" / "recordings"
SHARED_CHECK = SHARED / "check_parity.py"
EVERYWHERE = [
    "baseline",
    "fast",
    "jit_script+fork",
    "jit_trace+fork",
    "forward_threads+backward_threads",
    "fast+branch_threads",
]
WHOLE_GRAPHS = ["jit_script=update+fork"]
TOGGLES = [
    name
    for name, entry in CATALOGUE.items()
    if entry.exact and not entry.is_setting and name not in ("fast", "compile")
]
TOGGLES += [
    "jit_script=policy",
    "jit_trace=update",
    "jit_script=update",
    "jit_trace=q",
    "dtype=float64",
    "threads=2",
    "lanes=3",
    "fast+jit_script+fork+forward_threads",
]

PPO_CASES = ["ppo_shared_recurrent", "ppo_simple"]
IMAGE_CASES = ["simple", "ppo_simple"]
TOGGLE_CASES = ["extremes", "discrete", "recurrent", "simple", *PPO_CASES]
REFUSED = {
    "compact_images": [case for case in TOGGLE_CASES if case not in IMAGE_CASES],
    "cuda_graphs": [] if torch.cuda.is_available() else TOGGLE_CASES,
    "distinct_goals": TOGGLE_CASES,
    "fused_adam": TOGGLE_CASES if torch.__version__ < "2.4" else [],
    "no_wasted_passes": ["ppo_simple"],
    **dict.fromkeys(["native", "lanes", "lanes=3", "products"], ["ppo_shared_recurrent"]),
    **dict.fromkeys(["no_wasted_gradients", "batched_soft_update", "backward_threads", "jit_trace=q"], PPO_CASES),
}
pytestmark = pytest.mark.filterwarnings("ignore:fork runs serially", "ignore:.*torch.jit")


def workload_of(case, folder):
    config = folder / "sac.yaml"
    config.write_text(yaml.safe_dump({"behaviors": {"Agent": cases.behavior(case)}}, sort_keys=False), encoding="utf-8")
    return sacnb.load_workload(config=config, **cases.CASES[case][0])


def relative_error(actual, expected):
    actual = np.concatenate(actual)
    expected = np.concatenate(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def replay(case, variant, folder):
    recorded = json.loads((RECORDINGS / f"{case}.json").read_text(encoding="utf-8"))
    workload = workload_of(case, folder)
    sac = sacnb.build(workload, variant, capacity=cases.ROWS)
    before = {section: dict(tensors) for section, tensors in sac.state_dict().items() if section in recorded["shapes"]}
    assert {section: {k: list(v.shape) for k, v in named.items()} for section, named in before.items()} == recorded[
        "shapes"
    ]
    for section, tensors in before.items():
        for name, tensor in tensors.items():
            if (values := cases.weight(case, section, name, tuple(tensor.shape))) is not None:
                tensors[name] = torch.from_numpy(values)
    sac.load_state_dict(before)
    sac.global_step = cases.GLOBAL_STEP
    for update, expected in enumerate(recorded["statistics"]):
        columns, noise = cases.batch(case, update)
        actual = sac.update(
            sacnb.Batch.from_columns(columns), None if workload.algorithm.is_on_policy else torch.from_numpy(noise)
        )
        assert actual["Policy/Learning Rate"] == pytest.approx(expected["Policy/Learning Rate"])
        assert actual == pytest.approx({name: expected[name] for name in actual}, rel=2e-4, abs=2e-5)
    after = sac.state_dict()
    for section, moves in recorded["moves"].items():
        actual = [cases.sampled(after[section][name] - before[section][name]) for name in moves]
        assert relative_error(actual, list(moves.values())) < 0.02, section
    for section, means in recorded["adam_means"].items():
        actual = [cases.sampled(after[section]["state"][int(index)]["exp_avg"])[:4] for index in means]
        assert relative_error(actual, list(means.values())) < 0.002, section


@pytest.mark.parametrize("variant", EVERYWHERE)
@pytest.mark.parametrize("case", cases.CASES)
def test_every_network_kind(case, variant, tmp_path):
    variant = variant.removesuffix("+backward_threads") if case.startswith("ppo") else variant
    replay(case, variant, tmp_path)


@pytest.mark.parametrize("variant", TOGGLES)
@pytest.mark.parametrize("case", TOGGLE_CASES)
@pytest.mark.slow
def test_every_toggle(case, variant, tmp_path):
    if case in REFUSED.get(variant, ()):
        assert "cannot run" in sacnb.why_not(workload_of(case, tmp_path), variant)
    else:
        replay(case, variant + "+device=cuda" * (variant == "cuda_graphs"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["recurrent", "ppo_hybrid_streams"])
def test_compile(case, tmp_path):
    from torch._dynamo.utils import counters

    before = counters["stats"]["unique_graphs"]
    replay(case, "compile", tmp_path)
    assert counters["stats"]["unique_graphs"] >= before + (2 if case.startswith("ppo") else 4)


@pytest.mark.slow
@pytest.mark.parametrize("variant", WHOLE_GRAPHS)
@pytest.mark.parametrize("case", cases.CASES)
def test_the_whole_graph_of_every_network_kind(case, variant, tmp_path):
    replay(case, variant, tmp_path)


@pytest.mark.slow
def test_the_whole_update_compiles_around_its_lstm(tmp_path):
    from torch._dynamo.utils import counters

    before = counters["inductor"].total()
    replay("ppo_recurrent", "compile=update", tmp_path)
    assert counters["inductor"].total() > before


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_CHECK.exists(), reason="needs the reference recordings beside the checkout")
@pytest.mark.parametrize("folder", ["reference", "reference/ppo"])
@pytest.mark.parametrize(
    "variants",
    [
        pytest.param(EVERYWHERE[:2], id="usual"),
        pytest.param(EVERYWHERE[2:] + WHOLE_GRAPHS, marks=pytest.mark.exhaustive),
    ],
)
def test_outside_recordings(folder, variants):
    variants = [variant.removesuffix("+backward_threads") if "ppo" in folder else variant for variant in variants]
    flags = [word for variant in variants for word in ("--with", variant)]
    flags += sorted((SHARED_CHECK.parent / folder).glob("*.npz"))
    finished = subprocess.run([sys.executable, SHARED_CHECK, *flags], capture_output=True, encoding="utf-8")
    assert finished.returncode == 0, finished.stdout
