"""Every plot says what it shows, and its labels keep clear of each other."""

import itertools
from dataclasses import replace

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text
from places import FORMATS

import sacnb
from sacnb.lab.export import figures_of
from sacnb.lab.plots import timing as plots
from sacnb.lab.timing.sweeps import Sweep

LONG = "tensor_replay+shared_normalizer+no_wasted_passes+fused_adam+batched_soft_update+threads="


@pytest.fixture
def crowded(result):
    """Long names in two heats, every phase, and a stop in the second heat."""
    result["baseline"].rounds |= {4: [0.01], 5: [0.01]}
    result["baseline"].preview = [0.009]
    result["baseline"].phases = dict.fromkeys(plots.phase_colours(), 0.001)
    for number in range(3):
        name = f"{LONG}{number}"
        result.variants.append(replace(result["fast"], name=name, label=name, rounds={4: [3e-4], 5: [2e-4]}))
    return replace(result, stopped=True)


@pytest.fixture
def swept(result):
    axes = {"batch_size": [1024, 16, 1000, 1010, 32, 64, 128, 256, 512], "hidden_units": [16, 8], "threads": [1, 2]}
    made = Sweep({}, axes, ["fast", "fork", LONG])
    made.points = [(point, result) for point in made.grid()]
    return made


def drawn_texts(plot):
    """Those that a drawing really paints, with their boxes."""
    painted = {}
    draw = Text.draw

    def record(text, renderer):
        if text.get_visible() and text.get_text().strip():
            painted[text] = text.get_window_extent(renderer)
        draw(text, renderer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", record)
        FigureCanvasAgg(plot).draw()
    return [(text.get_text(), box) for text, box in painted.items()]


def assert_tidy(plot, caption="tiny with SAC"):
    texts = drawn_texts(plot)
    assert caption in plot.get_suptitle().replace("\n", " ")
    assert not [(one[0], other[0]) for one, other in itertools.combinations(texts, 2) if one[1].overlaps(other[1])]
    page = plot.bbox.padded(1)
    assert not [text for text, box in texts if not (page.contains(*box.min) and page.contains(*box.max))]


@pytest.mark.parametrize("kind", ["overview", "live", "speedups", "samples", "phases", "timeline", "warmup"])
def test_plots_of_a_crowded_result_are_tidy(crowded, kind):
    assert_tidy(getattr(plots, f"plot_{kind}")(crowded))


@pytest.mark.parametrize("draw", [sacnb.plot_sweep, sacnb.plot_heatmap])
def test_plots_of_a_sweep_are_tidy_and_sorted(swept, draw):
    assert_tidy(plot := draw(swept))
    assert [int(tick.get_text()) for tick in plot.axes[0].get_xticklabels()] == sorted(swept.axes["batch_size"])


def test_no_line_joins_two_heats(crowded):
    lines = [
        list(line.get_xdata()) for line in sacnb.plot_samples(crowded).axes[0].lines if line.get_color() == "#666666"
    ]
    assert all(rounds in lines for rounds in ([0], [1, 2, 3, 4], [5, 6]))


def test_a_plot_follows_the_reference_and_shows_a_stopped_figure(crowded):
    texts = [text for text, _ in drawn_texts(sacnb.plot_speedups(crowded.against("fork")))]
    assert "times as fast as fork" in texts
    assert "baseline" in texts
    assert "fork" not in texts
    texts = [text.replace("\n", " ") for text, _ in drawn_texts(sacnb.plot_speedups(crowded))]
    assert "40.8x, no interval after 2 rounds" in texts


@pytest.mark.parametrize("kind", ["timing", "sweep", "projection", "comparison"])
def test_every_plot_fits_one_column_and_names_its_algorithm(kind, result):
    example = sacnb.example_folder()
    results = {
        "timing": lambda: result,
        "sweep": lambda: sacnb.load_sweep(FORMATS / "sweep-1.json"),
        "projection": lambda: sacnb.load_result(FORMATS / "result-1-projected.json"),
        "comparison": lambda: sacnb.compare_runs(example / "run", example / "later"),
    }
    for plot in figures_of(results[kind](), 3.4).values():
        assert_tidy(plot, "SAC")
        assert all(axes.bbox.width > 0.45 * plot.bbox.width for axes in plot.axes)
        assert all(len(axes.get_xticks()) > 1 for axes in plot.axes)


@pytest.mark.parametrize("mode", ["update", "act"])
@pytest.mark.parametrize("variants", [1, 2, 4])
def test_the_playgrounds_plot_is_tidy(result, mode, variants):
    assert_tidy(
        plots.plot_live(replace(result, variants=result.variants[:variants], method=sacnb.Method(mode, rounds=4)))
    )


def test_stacked_timelines_line_up(result):
    result["fast"].timeline = [("losses", "a thread with a long name", 0.0, 0.001)]
    plot = sacnb.plot_timeline(result)
    assert_tidy(plot)
    assert len({tuple(axes.bbox.intervalx.round(3)) for axes in plot.axes}) == 1


def test_a_plot_for_a_paper_has_words_and_no_caption(swept):
    for plot in figures_of(swept, 3.4).values():
        texts = " ".join(text for text, _ in drawn_texts(plot.without_caption())).replace("\n", " ")
        assert "layer width" in texts
        assert "hidden_units" not in texts + plot.caption
        assert "with SAC" in plot.caption
        assert "with SAC" not in texts
