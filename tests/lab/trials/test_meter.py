"""A trial's arithmetic, on a made-up loop with a clock of its own."""

import itertools
import time

import pytest

from sacnb.core.errors import SacnbError
from sacnb.lab.trials import meter
from sacnb.lab.trials.meter import Account, Ledger

# the last two are for each step
AGENTS = 10
ROUND_SECONDS = 0.01
RECORDING_SECONDS = 1e-4
UPDATE_SECONDS = 5e-4


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


class MadeUp(meter.TimedLoop):
    """A trajectory is its number of steps."""

    def __init__(self, clock, buffer, horizon):
        super().__init__(["fast"])
        self.clock = clock
        self.buffer = buffer
        self.horizon = horizon
        self.rounds = self.stored = 0
        self.ledgers = [Ledger(self.learn_from)]

    def spend(self, seconds):
        self.clock.now += seconds

    def update(self):
        if self.stored < self.buffer:
            return False
        self.spend(self.stored * UPDATE_SECONDS)
        self.stored = 0
        return True

    def learn_from(self, steps):
        self.stored += steps
        self.ledgers[0].record(lambda: self.spend(steps * RECORDING_SECONDS), [steps], steps)
        self.ledgers[0].update(self.update)

    def advance(self):
        self.spend(ROUND_SECONDS)
        self.rounds += 1
        self.ledgers[0].steps += AGENTS
        if self.rounds >= self.horizon:
            self.learn_from(self.rounds * AGENTS)
            self.rounds = 0
        return AGENTS

    def horizons(self):
        return [(self, "horizon")]


@pytest.fixture
def clock(monkeypatch):
    made = Clock()
    monkeypatch.setattr(time, "perf_counter", made)
    monkeypatch.setattr(time, "monotonic", made)
    return made


@pytest.mark.parametrize(("buffer", "horizon"), [(10, 1), (700, 20), (100_000, 5), (100_000, 10_000)])
def test_learning_has_its_true_share_however_seldom_it_comes(clock, buffer, horizon):
    loop = MadeUp(clock, buffer, horizon)
    told = []
    meter.measure(loop, 2, told.append)
    true = 1 / (ROUND_SECONDS / AGENTS + RECORDING_SECONDS + UPDATE_SECONDS)
    assert [reading.steps_per_second for _, reading in told[1:]] == pytest.approx([true] * meter.BLOCKS)
    low, high = told[-1][1].interval
    assert low < true < high
    assert told[1][1].interval is None
    assert told[-1][1].update_seconds == pytest.approx(UPDATE_SECONDS)
    assert loop.horizon == horizon


def test_a_trainer_that_gets_no_trajectory_is_not_called_free(clock):
    loop = MadeUp(clock, 10, 10**9)
    loop.horizons = list
    with pytest.raises(SacnbError, match="no update could be timed"):
        meter.measure(loop, 1, print)


def test_an_interval_grows_with_the_scatter():
    steady = Account([(1, 10), (2, 20), (3, 30)])
    uneven = Account([(1, 10), (2, 10), (3, 10)])
    assert steady.seconds_per_step == pytest.approx(0.1)
    assert steady.margin == pytest.approx(0)
    assert uneven.margin == pytest.approx(4.303 * 0.1 / 3**0.5, rel=1e-3)


def test_an_update_is_hidden_while_a_player_works():
    spans = [("Unity", 0, 0, 4), ("Unity", 0, 10, 14), ("Unity", 1, 0, 1), ("updating", meter.TRAINER, 1, 9)]
    assert meter.hidden_seconds(spans) == pytest.approx((3 + 0) / 2)


def test_a_timeline_shows_the_steps_around_an_update():
    spans = [("Unity", 0, step, step + 0.5) for step in range(100)] + [("updating", meter.TRAINER, 70.2, 70.9)]
    shown = meter.excerpt(spans)
    assert len(shown) == meter.STEPS_SHOWN + 1
    assert shown[0][2] == 0
    assert shown[-1] == ("updating", meter.TRAINER, pytest.approx(8.2), pytest.approx(8.9))


def test_a_long_update_is_cut_off_in_a_timeline():
    steps = [("Unity", 0, start, start + 0.5) for start in (*range(50), *range(550, 600))]
    shown = meter.excerpt([*steps, ("updating", meter.TRAINER, 49.5, 549.5)])
    assert len(shown) == meter.STEPS_BEFORE_UPDATE + 1
    assert shown[-1][2:] == (8.5, meter.STEPS_SHOWN + 2)


def test_an_update_at_a_blocks_start_leaves_the_timeline_its_steps():
    steps = [("Unity", 0, start, start + 0.5) for start in (0, *range(500, 520))]
    shown = meter.excerpt([*steps, ("updating", meter.TRAINER, 0.5, 499.5)])
    assert [span[0] for span in shown] == ["Unity"] * (meter.STEPS_BEFORE_UPDATE + 1)


def test_rows_take_turns_and_only_those_that_learn_pay_for_it(clock):
    loop = MadeUp(clock, 700, 20)
    loop.rows = ["floor", "fast"]
    learning = loop.advance
    loop.advance = lambda: learning() if loop.row == "fast" else loop.spend(ROUND_SECONDS) or AGENTS
    told = []
    meter.measure(loop, 2, told.append)
    assert [row for row, _ in told[1:]] == ["floor", "fast"] * meter.BLOCKS
    floor, fast = (reading.steps_per_second for _, reading in told[-2:])
    assert floor == pytest.approx(AGENTS / ROUND_SECONDS)
    assert fast == pytest.approx(1 / (ROUND_SECONDS / AGENTS + RECORDING_SECONDS + UPDATE_SECONDS))


@pytest.mark.parametrize("paused_round", [200, 203, 215])
def test_a_pause_of_the_editor_is_not_timed(clock, paused_round):
    loop = MadeUp(clock, 700, 20)
    loop.is_editor = True
    advance = loop.advance
    rounds = itertools.count()
    loop.advance = lambda: loop.spend(4 if next(rounds) == paused_round else 0) or advance()
    told = []
    meter.measure(loop, 8, told.append)
    assert "the Editor was paused, so that block is timed again" in told
    assert told[-1][1].steps_per_second == pytest.approx(
        1 / (ROUND_SECONDS / AGENTS + RECORDING_SECONDS + UPDATE_SECONDS)
    )
