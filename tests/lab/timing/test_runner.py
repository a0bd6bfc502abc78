"""Real worker processes: rounds, failures that stay alone, and nothing left behind."""

import itertools
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from made_up import measurement

import sacnb
from sacnb.lab.timing import host, workers as processes
from sacnb.lab.timing.sweeps import neighbours
from sacnb.lab.timing.tuning import _winner
from sacnb.lab.timing.workers import start_standby

QUICK = {"rounds": 3, "seconds": 0.01}


@pytest.mark.slow
@pytest.mark.alone
def test_failures_stay_alone_and_workers_are_bounded(tiny, catalogue, workers_alive, monkeypatch):
    sacnb.optimization("Crashes.", name="crash")(lambda plan: plan.replace(soft_update=lambda *_: os._exit(7)))
    sacnb.optimization("Hangs.", name="hang")(lambda plan: plan.replace(soft_update=lambda *_: time.sleep(999)))
    sacnb.optimization("Wrong, and prints.", name="wrong")(lambda plan: plan.replace(soft_update=lambda *_: print(1)))
    requests = []
    ask = processes.Worker.ask

    def watched(worker, request, timeout):
        variant, method, *_ = *request.args, None
        variant = getattr(variant, "variant", variant)  # a set-up sends the whole subject
        requests.append((getattr(method, "__name__", None), variant, len(workers_alive())))
        return ask(worker, request, 6 if variant == "hang" else timeout)

    monkeypatch.setattr(processes.Worker, "ask", watched)
    result = sacnb.bench(
        tiny, ["crash", "hang", "wrong", "tensor_replay+interop_threads=1"], max_workers=3, rounds=8, seconds=0.01
    )
    assert "exit code 7" in result["crash"].problem
    assert "no answer" in result["hang"].problem
    assert "differ" in result["wrong"].problem
    assert not result["wrong"].rounds
    assert [result.verdict(name) for name in ("crash", "hang", "wrong")] == ["failed"] * 3
    ((survivor, _),) = result.ranking()
    assert len(survivor.rounds) == 8
    assert survivor.rounds.keys() <= result["baseline"].rounds.keys()
    assert survivor.peak_memory_mb > 50
    assert {"sampling", "Q forward", "soft update"} <= survivor.phases.keys()
    order = [name for request, name, _ in requests if request == "time_block"][-16:]
    assert {tuple(order[place : place + 2]) for place in range(0, 16, 2)} == {
        ("baseline", survivor.name),
        (survivor.name, "baseline"),
    }
    assert max(alive for *_, alive in requests) == 3
    assert not workers_alive()


@pytest.mark.slow
def test_a_variant_that_goes_wrong_after_many_calls_is_never_ranked(tiny, catalogue):
    @sacnb.optimization("Right at first.")
    def tiring(plan):
        calls = itertools.count()
        return plan.replace(soft_update=lambda *arguments: next(calls) > 50 or plan.soft_update(*arguments))

    assert sacnb.verify(tiny, "tiring")
    result = sacnb.bench(tiny, ["tiring"], rounds=20, seconds=0)
    assert result["tiring"].problem.startswith("after its last round")
    assert not result["tiring"].equivalent
    assert len(result["tiring"].rounds) == 20
    assert not result.ranking()


@pytest.mark.windows
@pytest.mark.parametrize("how", ["stop", "interrupt"])
def test_stopping_keeps_what_there_is_and_leaves_no_worker(tiny, workers_alive, how):
    def on_progress(progress):
        if progress.partial is not None:
            assert workers_alive()
            if how == "interrupt":
                raise KeyboardInterrupt
            monitor.stop()

    result = sacnb.bench(tiny, ["fast"], monitor=(monitor := sacnb.Monitor(on_progress)), **QUICK)
    assert result.stopped
    assert result["baseline"].preview
    assert "fast" in result.skipped
    assert not workers_alive()


@pytest.mark.slow
def test_a_death_at_start_up_fails_one_variant_and_a_late_one_keeps_the_rounds(tiny, workers_alive, monkeypatch):
    def on_progress(progress):
        if progress.message == "Starting workers":
            monkeypatch.setattr(processes, "_BOOTSTRAP", "raise SystemExit('no start')")
        if progress.message.startswith("Round 2"):
            workers_alive()[-1].kill()

    result = sacnb.bench(tiny, ["fast"], monitor=sacnb.Monitor(on_progress), **QUICK)
    assert "no start" in result["fast"].problem
    assert result.stopped
    assert len(result["baseline"].rounds) == 2
    assert "the baseline cannot run" in result.notes[0]


@pytest.mark.windows
@pytest.mark.slow
def test_a_busy_worker_does_not_outlive_a_killed_parent(workers_alive):
    script = (
        "import sacnb; report = lambda now: print(now.message, flush=True);"
        "sacnb.bench(sacnb.load_workload('3DBall'), [], monitor=sacnb.Monitor(report), seconds=500)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, encoding="utf-8") as parent:
        next(line for line in parent.stdout if "Setting up" in line)
        time.sleep(1)
        (worker,) = workers_alive(parent.pid)[-1:]
        parent.send_signal(getattr(signal, "SIGKILL", signal.SIGTERM))
    deadline = time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.1)


@pytest.mark.parametrize("error", ["psutil.NoSuchProcess(1)", "RuntimeError"])
def test_a_worker_ends_even_if_its_children_cannot_be_listed(error):
    script = f"""
import psutil, subprocess, sys, threading, time
from unittest import mock
from sacnb.lab.timing import worker_main as worker
(parent := subprocess.Popen([sys.executable, "-c", ""])).wait()
psutil.Process.children = mock.Mock(side_effect={error})
print("watching", flush=True)
threading.Thread(target=worker._end_with, args=[parent.pid], daemon=True).start()
time.sleep(30)
print("it outlived its parent")
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, encoding="utf-8")
    assert finished.stdout == "watching\n"
    killed = signal.SIGTERM if os.name == "nt" else -signal.SIGKILL
    assert finished.returncode == (1 if error == "RuntimeError" else killed)


@pytest.mark.slow
def test_a_sweep_resumes_and_protects_another_sweeps_file(tiny, tmp_path):
    arguments = (tiny, ["tensor_replay", "compact_images"], {"batch_size": [8, 16]})
    path = tmp_path / "sweep.json"
    monitor = sacnb.Monitor(lambda progress: progress.partial and monitor.stop())
    first = sacnb.sweep(*arguments, path=path, monitor=monitor, mode="act", **QUICK)
    assert first.stopped
    assert len(sacnb.load_sweep(path).points) == 1
    second = sacnb.sweep(*arguments, path=path, mode="act", **QUICK)
    assert second.points[0][1].to_json() == first.points[0][1].to_json()
    assert second.speedup("tensor_replay", {"batch_size": 16})
    assert not second.speedup("compact_images", {"batch_size": 16})
    assert b"batch" in sacnb.plot_sweep(second).encoded("svg")
    with pytest.raises(sacnb.InputError, match="another workload"):
        sacnb.sweep(tiny.resized(hidden_units=9), *arguments[1:], path=path, mode="act", **QUICK)


def test_an_ablation_changes_one_toggle_at_a_time(tiny):
    assert neighbours(tiny, "foreach_adam+fork", add=["native", "jit_trace"]) == {
        "foreach_adam+fork": "foreach_adam+fork",
        "without foreach_adam": "fork",
        "without fork": "foreach_adam",
        "with jit_trace": "foreach_adam+jit_trace+fork",
    }


@pytest.mark.slow
def test_tuning_lists_what_it_skipped_and_confirms_a_winner(tiny, catalogue):
    sacnb.optimization("Raises.", name="raises")(lambda plan: 1 / 0)
    result = sacnb.tune(tiny, budget=1, **QUICK)
    expected = None if result.disturbed else "fast" if result.verdict("fast") == "faster" else "baseline"
    assert result.winner == expected
    assert len(result["fast"].rounds) == 3
    assert "does not fit" in result.skipped["fast+jit_script=update"]


def test_the_search_drops_losers_and_keeps_a_clear_winner(tiny, monkeypatch):
    from sacnb.lab.timing.tuning import Search

    monkeypatch.setattr("sacnb.lab.timing.tuning.available_cores", lambda: 2)

    class Scripted:
        alive = True

        def ask(self, call, timeout):
            if call.func is not host.call_subject:
                return {}
            name = call.args[0]
            request = call.args[1].__name__
            asked.append((request, name))
            if request == "admit":
                return {"problem": "differs" if "jit_trace" in name else None}
            return [{"fast": 1.0, "fast+threads=1": 0.7, "fast+threads=2": 0.5}.get(name, 2.0)]

    asked = []
    workers = processes.Workers(sacnb.Monitor())
    workers.take = lambda count: [Scripted()]
    search = Search(tiny, sacnb.Method(), workers, 25)
    with workers:
        search.run()
    assert search.best == "fast+threads=2"
    assert asked.count(("time_block", "fast+lanes=1")) == 3
    assert all("differs" in why for name, why in search.skipped.items() if "jit_trace" in name)
    assert not any(request == "time_block" and "jit_trace" in name for request, name in asked)


@pytest.mark.slow
def test_profiles_open_with_the_standard_tools(tiny, tmp_path):
    import json
    import pstats

    made = sacnb.profile(tiny, "baseline", **QUICK)
    (path := tmp_path / "update.prof").write_bytes(made.prof)
    assert pstats.Stats(str(path)).total_calls > 100
    assert any("sac_losses" in entry.name for entry in sacnb.read_prof(path))
    assert "aten::addmm" in [entry.name for entry in made.operators]
    assert "aten::addmm" in str(json.loads(made.trace))
    path.write_bytes(made.prof[:200])
    with pytest.raises(sacnb.InputError, match="update.prof: not a cProfile file"):
        sacnb.read_prof(path)


@pytest.mark.slow
def test_an_optimization_that_raises_fails_its_own_row(tiny, catalogue):
    sacnb.optimization("Raises.", name="raises")(lambda plan: 1 / 0)
    sacnb.optimization("Forgets the plan.", name="forgets")(lambda plan: None)
    sacnb.optimization("Cannot say.", name="unsure", unavailable=lambda: {}["key"])(lambda plan: plan)
    names = ["fast+raises", "forgets", "unsure", "tensor_replay"]
    result = sacnb.bench(tiny, names, skip_refused=True, reuse_workers=True, max_workers=2, mode="act", **QUICK)
    assert "ZeroDivisionError" in result["fast+raises"].problem
    assert "must return a plan" in result["forgets"].problem
    assert "KeyError" in result.skipped["unsure"]
    assert [each.name for each, _ in result.ranking()] == ["tensor_replay"]
    assert "with raises" in neighbours(tiny, "fork")


def test_the_standby_worker_serves_the_next_job_unless_its_surroundings_changed(tiny, workers_alive, monkeypatch):
    start_standby()
    start_standby()
    (waiting,) = workers_alive()
    monkeypatch.setattr(sys, "path", [*sys.path, "setuptools/_vendor"])
    serving = set()
    monitor = sacnb.Monitor(lambda now: serving.update(workers_alive()))
    assert sacnb.bench(tiny, [], monitor=monitor, rounds=3, seconds=0.01)["baseline"].rounds
    assert serving == {waiting}
    assert not workers_alive()
    start_standby()
    (stale,) = workers_alive()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with processes.Workers(sacnb.Monitor()) as workers:
        assert workers.take(1)[0].process_id != stale.pid
    assert not workers_alive()


@pytest.mark.parametrize(("seconds", "winner"), [(0.001, "fast+threads=2"), (0.002, "fast")])
def test_tuning_compares_its_choice_with_fast_across_heats(result, seconds, winner):
    baseline = result["baseline"]
    found = measurement("fast+threads=2", seconds)
    baseline.rounds |= {number + 4: samples for number, samples in baseline.rounds.items()}
    found.rounds = {number + 4: samples for number, samples in found.rounds.items()}
    result.variants.append(found)
    assert _winner(result, found.name) == winner
