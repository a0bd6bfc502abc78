import psutil
import pytest
from hypothesis import HealthCheck, settings

import sacnb

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def tiny():
    """Hybrid actions and a normalizer, so that most of the update is in play."""
    return sacnb.Workload(
        "tiny", [[5]], continuous=2, branches=[3], batch_size=16, hidden_units=8, normalize=True, replay_size=64
    )


@pytest.fixture
def catalogue():
    """Optimizations that a test registers are gone afterwards."""
    from sacnb.optimizations.base import CATALOGUE

    before = dict(CATALOGUE)
    yield CATALOGUE
    CATALOGUE.clear()
    CATALOGUE.update(before)


@pytest.fixture
def workers_alive():
    def find(parent=None):
        children = psutil.Process(parent).children(recursive=True)
        return [child for child in children if "sacnb.measure.worker" in " ".join(_command(child))]

    return find


def _command(process):
    try:
        return process.cmdline()
    except psutil.Error:
        return []


@pytest.fixture
def result(tiny):
    """Made-up samples: `fast` is four times as fast, `fork` half as fast, and `wrong` failed its check."""
    from sacnb.measure.results import Measurement
    from sacnb.measure.runner import new_result

    made = new_result(tiny, sacnb.Method(rounds=4))
    for name, seconds, setup in (
        ("baseline", 0.008, 1.0),
        ("fast", 0.002, 4.0),
        ("fork", 0.016, 1.0),
        ("wrong", 0.001, 1.0),
    ):
        made.variants.append(
            Measurement(
                name,
                name,
                equivalent=name != "wrong",
                problem="the weights differ" if name == "wrong" else None,
                setup_seconds=setup,
                warmup=[3 * seconds, seconds],
                rounds={number: [seconds * (1 + number / 10)] * 3 for number in range(4)},
                phases={"sampling": seconds / 4, "losses": seconds / 2},
                timeline=[("losses", "MainThread", 0.0, seconds)],
            )
        )
    return made
