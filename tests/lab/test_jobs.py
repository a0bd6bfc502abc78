"""Jobs take turns, and drawing stays out of the timings."""

import threading
import time

import pytest

import sacnb
from sacnb.lab import jobs
from sacnb.lab.jobs import StoppedError


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def on_thread(work):
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def test_turns_come_in_the_order_in_which_they_were_taken():
    order = []
    said = []
    places = [jobs.Turn(name, sacnb.Monitor(lambda now: said.append(now.message))) for name in "abc"]

    def run(place):
        with place, jobs.turn("nested", sacnb.Monitor()):
            order.append(place.name)

    threads = [on_thread(lambda place=place: run(place)) for place in places[:0:-1]]
    until(lambda: len(said) == 2)
    assert sorted(said) == ["Waiting for a and 1 more to end", "Waiting for a to end"]
    run(places[0])
    for thread in threads:
        thread.join()
    assert order == ["a", "b", "c"]
    assert jobs.is_idle()


@pytest.mark.parametrize(
    "job",
    [
        lambda workload: sacnb.bench(workload),
        lambda workload: sacnb.tune(workload),
        lambda workload: sacnb.sweep(workload, ["fast"], {"batch_size": [8]}),
        lambda workload: sacnb.train(sacnb.BallBalance(), workload),
    ],
)
def test_a_call_waits_for_its_turn_says_so_and_is_dropped_by_a_stop(tiny, job, workers_alive, capsys):
    outcomes = []
    with jobs.Turn("another", running := sacnb.Monitor()):
        thread = on_thread(lambda: outcomes.append(job(tiny)))
        until(lambda: len(jobs._line) == 2)
        assert not workers_alive()
        assert not outcomes
        jobs.stop_all()
        thread.join()
    assert running.stopped
    assert outcomes[0].stopped
    assert jobs.is_idle()
    assert "waits until" in capsys.readouterr().err


def test_a_stop_leaves_a_set_up_behind_and_the_next_job_waits_for_it():
    started = threading.Event()
    release = threading.Event()
    ended = []

    def job():
        with pytest.raises(StoppedError), jobs.turn("job", sacnb.Monitor()):
            jobs.stoppable(lambda: (started.set(), release.wait()))
        ended.append(True)

    thread = on_thread(job)
    started.wait()
    jobs.stop_all()
    thread.join()
    assert ended
    assert not jobs.is_idle()
    release.set()
    until(jobs.is_idle)


def test_a_block_during_which_something_was_drawn_is_timed_again():
    def draw():
        with jobs.drawing():
            pass

    def block():
        blocks.append(len(blocks))
        if len(blocks) == 1:
            on_thread(draw).join()
        return blocks[-1]

    blocks = []
    assert jobs.undisturbed(block) == 1
