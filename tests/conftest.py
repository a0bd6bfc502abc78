import signal

import psutil
import pytest
from hypothesis import HealthCheck, settings
from made_up import Runner, measurement, until

import sacnb
from sacnb.lab.jobs import is_idle, stop_all
from sacnb.lab.timing.bench import new_result

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it in a job that runs in the background


@pytest.fixture
def tiny():
    """Hybrid actions and a normalizer, so that most of the update is in play."""
    return sacnb.Workload(
        "tiny", [[5]], continuous=2, branches=[3], batch_size=16, hidden_units=8, normalize=True, replay_size=64
    )


@pytest.fixture
def catalogue():
    """Optimizations that a test registers are gone afterwards."""
    from sacnb.optimizations.catalogue import CATALOGUE

    before = dict(CATALOGUE)
    yield CATALOGUE
    CATALOGUE.clear()
    CATALOGUE.update(before)


@pytest.fixture
def workers_alive():
    def find(parent=None):
        children = psutil.Process(parent).children(recursive=True)
        return [child for child in children if "sacnb.lab.timing.worker_main" in " ".join(_command(child))]

    return find


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.fixture
def result(tiny):
    """Made-up samples: `fast` is four times as fast, `fork` half as fast, and `wrong` failed its check."""
    made = new_result(tiny, sacnb.Method(rounds=4))
    made.variants = [
        measurement("baseline", 0.008),
        measurement("fast", 0.002, setup=4.0),
        measurement("fork", 0.016),
        measurement("wrong", 0.001, problem="the weights differ"),
    ]
    return made


@pytest.fixture
def runner(monkeypatch):
    """Playgrounds get made-up results at once, and spend no time on a browser that is not there."""
    from sacnb.lab.panels import panel, playground

    made = Runner()
    monkeypatch.setattr(playground, "bench", made.bench)
    monkeypatch.setattr(playground, "tune", made.tune)
    monkeypatch.setattr(panel, "BROWSER_SECONDS", 0)
    yield made
    stop_all()
    until(is_idle)
