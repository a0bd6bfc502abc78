"""A trial's speeds, and who waited for whom."""

from matplotlib.axes import Axes
from matplotlib.patches import Patch

from sacnb.text import significant
from sacnb.training.reading import TRAINER
from sacnb.trials.outcome import FLOOR, Point, Trial
from sacnb.view.figure import BLUE, GREEN, GREY, VERMILION, WIDTH, Plot, dress, label_rows

LOOP_COLOURS = {FLOOR: "#CCCCCC", "stock": GREY, "in_order": "#56B4E9", "fast": BLUE}
# Later ones are drawn over earlier ones.
ACTIVITIES = {
    "Unity": ("Unity's step", GREEN),
    "serving": ("messages and acting", BLUE),
    "recording": ("trajectories", "#E69F00"),
    "updating": ("update", VERMILION),
    "waiting": ("waiting", "#F2F2F2"),
}


def plot_trial(trial: Trial, width: float = WIDTH) -> Plot:
    """Steps per second, with a dot for each block and a dashed line at the floor."""
    plot = Plot(0.85 + 0.27 * max(len(trial.points), 2), width, trial.description)
    axes = plot.subplots()
    for row, point in enumerate(trial.points):
        axes.barh(row, point.steps_per_second, 0.7, color=LOOP_COLOURS[point.loop])
        axes.plot(point.blocks, [row] * len(point.blocks), ".", color="black", alpha=0.35, ms=3)
        if point.interval:
            axes.plot(point.interval, [row, row], "|-", color="black", linewidth=1)
        if floor := trial.point(FLOOR, point.num_envs):
            axes.plot([floor.steps_per_second] * 2, [row - 0.5, row + 0.5], "--", color=GREY, linewidth=1)
        text = significant(point.steps_per_second)
        axes.text(1.02, row, text, transform=axes.get_yaxis_transform(), va="center", fontsize=8.5)
    axes.set_xlim(left=0)
    label_rows(axes, [point.label for point in trial.points], 30)
    dress(axes, "Steps a second, beside the floor", "agents' decisions a second, with the 95% interval")
    return plot


def _players(point: Point) -> int:
    return max(span[1] for span in point.timeline) + 1


def _draw_lanes(axes: Axes, point: Point) -> None:
    players, end = _players(point), max(span[3] for span in point.timeline)
    spans = [("serving", TRAINER, 0, end), *(("waiting", lane, 0, end) for lane in range(players)), *point.timeline]
    bars: dict[tuple[str, int], list[tuple[float, float]]] = {}
    for activity, lane, start, stop in spans:
        bars.setdefault((activity, lane), []).append((1e3 * start, 1e3 * (stop - start)))
    for (activity, lane), own in bars.items():
        row = players if lane == TRAINER else lane
        axes.broken_barh(own, (row - 0.4, 0.8), facecolor=ACTIVITIES[activity][1], linewidth=0)
    label_rows(axes, [*(f"player {number + 1}" for number in range(players)), "trainer"])
    dress(axes, f"Who waits for whom: {point.label}")


def timelines_of(trial: Trial) -> list[Point]:
    """sacnb's loops, with the most environments so far."""
    points = [each for each in trial.points if each.timeline and each.loop != FLOOR]
    return [each for each in points if each.num_envs == points[-1].num_envs]


def plot_lanes(trial: Trial, width: float = WIDTH) -> Plot:
    """A few steps, with a lane for each player and one for the trainer. Colours above each other overlap in time."""
    points = timelines_of(trial)
    lanes = [_players(point) + 1 for point in points] or [1]
    plot = Plot(0.7 + sum(0.4 + 0.17 * count for count in lanes), width)
    panels = plot.subplots(len(lanes), sharex=True, squeeze=False, height_ratios=[count + 0.2 for count in lanes])[:, 0]
    for axes, point in zip(panels, points, strict=False):
        _draw_lanes(axes, point)
    panels[-1].set_xlim(0, 1e3 * max((max(span[3] for span in each.timeline) for each in points), default=1))
    panels[-1].set_xlabel("ms; a long update is cut off", fontsize=9)
    names, colours = zip(*ACTIVITIES.values(), strict=True)
    patches = [Patch(facecolor=colour, edgecolor="#CCCCCC") for colour in colours]
    plot.legend(patches, names, loc="outside lower center", ncols=5, frameon=False, fontsize=8.5, columnspacing=1)
    return plot
