"""Each figure's plotted values, against an independent computation from `load_scores` and `load_predictions`."""

import io
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from fake_sweeps import GRIDS, load_sweep, make_grid, make_site, write_fake_sweep
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager
from PIL import Image
from scipy import stats

from tta_bench.collect.figures import fonts, get_featured_algorithm, images, plot_figures, predictions, scores, search
from tta_bench.collect.figures.ranks import find_indistinguishable_groups, plot_rank_diagram
from tta_bench.collect.options import ReportOptions
from tta_bench.collect.predictions import load_predictions
from tta_bench.collect.report.ranks import compute_rankings
from tta_bench.collect.scores import load_scores
from tta_bench.collect.table_builder import build_table_groups


def load_outcomes(output_directory, algorithm, target, seed):
    """Return the probabilities, the labels and whether each prediction is correct."""
    frame = load_predictions(output_directory, algorithm=algorithm, target=target, seed=seed)
    probabilities, labels = frame.filter(like="probability").to_numpy(), frame["label"].to_numpy(dtype=int)
    return probabilities, labels, probabilities.argmax(axis=1) == labels


def load_tent_auc(output_directory):
    """Return the mean over seeds, as settings by targets."""
    runs = load_scores(output_directory).query("algorithm == 'tent'")
    return runs.pivot_table("auc", "settings_index", "target")


def get_line(axes, label):
    (line,) = (line for line in axes.lines if line.get_label() == label)
    return line


def test_gains_bars_dots_and_intervals(fake_output):
    axes = scores.plot_gains(load_sweep(fake_output)).figure.axes[0]
    runs = load_scores(fake_output).query("is_default").pivot_table("auc", ["target", "seed"], "algorithm")
    gains = runs[["tent", "t3a"]].sub(runs["source"], axis="index")
    default_bars, tent_interval, _, oracle_bars, *_ = axes.containers
    assert [label.get_text() for label in axes.get_yticklabels()] == ["tent", "t3a"]
    assert default_bars.datavalues == pytest.approx(gains.mean().to_numpy())
    assert oracle_bars.datavalues[0] == pytest.approx(load_tent_auc(fake_output).max().mean() - runs["source"].mean())
    np.testing.assert_allclose(axes.collections[0].get_offsets()[:, 0], gains["tent"].groupby("target").mean())
    expected = stats.ttest_1samp(gains["tent"].groupby("seed").mean(), 0).confidence_interval()
    assert tent_interval.lines[2][0].get_segments()[0][:, 0] == pytest.approx(tuple(expected))


def test_gains_follow_selection_and_metric(fake_output):
    options = ReportOptions(rules=["source-val"], criterion="each", metrics=["accuracy"])
    ((table,),) = build_table_groups(load_sweep(fake_output), options)
    source_mean, *means = (row.cells[table.average_column, "accuracy"].mean for row in table.rows)
    (axes,) = scores.plot_gains(load_sweep(fake_output), options).figure.axes
    assert axes.containers[0].datavalues == pytest.approx(np.subtract(means, source_mean))


def test_budget_curve_ends_at_the_minimum_of_a_metric_where_lower_is_better(fake_output):
    runs = load_scores(fake_output, metrics="brier")
    means = runs.query("algorithm == 'tent'").pivot_table("brier", "settings_index", "target")
    (axes,) = search.plot_search_budget(load_sweep(fake_output), "brier").figure.axes
    assert get_line(axes, "tent").get_ydata()[[0, -1]] == pytest.approx([means.mean().mean(), means.min().mean()])
    expected = runs.query("algorithm == 'source'")["brier"].mean()
    assert get_line(axes, "Source").get_ydata()[0] == pytest.approx(expected)


def test_sensitivity_plots_few_random_trials_at_their_values(fake_output):
    results = load_sweep(fake_output)
    results.algorithm_grids[1].search = "random"
    (axes,) = search.plot_sensitivity(results).figure.axes
    assert sorted(axes.collections[0].get_offsets()[:, 0]) == [0.001, 0.01, 0.1]


def test_heat_map_has_sources_as_rows_and_targets_as_columns(all_pairs_output):
    axes = scores.plot_transfer_matrices(load_sweep(all_pairs_output), ReportOptions()).figure.axes[2]
    expected = load_scores(all_pairs_output).query("algorithm == 't3a'").pivot_table("auc", "source", "target")
    assert axes.get_title() == "t3a"
    np.testing.assert_allclose(axes.images[0].get_array().filled(np.nan), expected)


def test_sensitivity_plots_mean_auc_against_sorted_values(fake_output):
    (axes,) = search.plot_sensitivity(load_sweep(fake_output)).figure.axes
    assert (axes.get_title(), axes.get_xlabel()) == ("tent", "lr")
    assert [label.get_text() for label in axes.get_xticklabels()] == ["0.001", "0.01", "0.1"]
    np.testing.assert_allclose(axes.lines[0].get_ydata(), load_tent_auc(fake_output).mean(axis=1)[::-1])


def test_sensitivity_plots_sampled_values_on_a_logarithmic_axis(tmp_path):
    rates = np.geomspace(1e-5, 1e-2, 7)
    write_fake_sweep(tmp_path, [make_grid("tent", [{"lr": lr} for lr in rates])], [make_site("A")], seeds=[0])
    (axes,) = search.plot_sensitivity(load_sweep(tmp_path)).figure.axes
    assert axes.get_xscale() == "log"
    np.testing.assert_allclose(axes.collections[0].get_offsets(), np.column_stack([rates, load_tent_auc(tmp_path)]))


@pytest.mark.parametrize("trial_indices", [[], [0, 1, 1, 2]])
def test_budget_curve_is_mean_best_score_over_subsets_of_trials(fake_output, trial_indices):
    results, auc = load_sweep(fake_output), load_tent_auc(fake_output)
    results.algorithm_grids[1].trial_indices = trial_indices
    trials = trial_indices or [0, 1, 2]
    expected = [
        np.mean([auc.loc[list(subset)].max().mean() for subset in combinations(trials, size)])
        for size in range(1, len(trials) + 1)
    ]
    (axes,) = search.plot_search_budget(results).figure.axes
    np.testing.assert_allclose(get_line(axes, "tent").get_ydata(), expected)
    assert list(get_line(axes, "t3a").get_xdata()) == [1]
    source_auc = load_scores(fake_output).query("algorithm == 'source'")["auc"].mean()
    assert get_line(axes, "Source").get_ydata()[0] == pytest.approx(source_auc)


@pytest.mark.parametrize(("label", "algorithm"), [("tent", "tent"), ("Source", "source")])
def test_stream_figure_plots_moving_accuracy(fake_output, label, algorithm):
    line = get_line(predictions.plot_stream_accuracy(load_sweep(fake_output)).figure.axes[1], label)
    is_correct = np.array([load_outcomes(fake_output, algorithm, "B", seed)[2] for seed in (0, 1)])
    expected = [(stop, 100 * is_correct[:, stop - 4 : stop].mean()) for stop in range(4, 22)]
    np.testing.assert_allclose(line.get_xydata(), expected, atol=1e-9)


def test_confidence_figure_plots_accuracy_of_lowest_entropy_images(fake_output):
    results = load_sweep(fake_output)
    line = get_line(predictions.plot_accuracy_by_confidence(results, GRIDS[1]).figure.axes[2], "tent")
    expected = []
    for seed in (0, 1):
        probabilities, _, is_correct = load_outcomes(fake_output, "tent", "C", seed)
        ordered = is_correct[np.argsort(stats.entropy(probabilities, axis=1))]
        expected.append([100 * ordered[:count].mean() for count in (3, 5, 7, 9, 11, 13, 15, 17, 19, 21)])
    np.testing.assert_allclose(line.get_ydata(), np.mean(expected, axis=0))


def test_confusion_figure_normalizes_each_true_class(fake_output):
    axes = predictions.plot_confusion_matrices(load_sweep(fake_output), GRIDS[1]).figure.axes[0]
    outcomes = [load_outcomes(fake_output, "tent", "A", seed) for seed in (0, 1)]
    probabilities, labels, _ = map(np.concatenate, zip(*outcomes, strict=True))
    expected = 100 * pd.crosstab(labels, probabilities.argmax(axis=1), normalize="index")
    np.testing.assert_allclose(axes.images[0].get_array(), expected)


def test_reliability_diagram_plots_deciles_of_confidence(fake_output):
    axes = predictions.plot_reliability_diagram(load_sweep(fake_output)).figure.axes[1]
    outcomes = [load_outcomes(fake_output, "tent", target, seed) for target in "ABC" for seed in (0, 1)]
    probabilities, _, is_correct = map(np.concatenate, zip(*outcomes, strict=True))
    frame = pd.DataFrame({"confidence": probabilities.max(axis=1), "accuracy": is_correct}).sort_values("confidence")
    expected = frame.groupby(np.repeat(range(10), [13] * 6 + [12] * 4)).mean()
    np.testing.assert_allclose(axes.lines[1].get_xydata(), expected, rtol=1e-5)


def test_class_figure_plots_each_sites_counts(completed_sweep):
    figure = predictions.plot_class_distributions(load_sweep(completed_sweep / "out")).figure
    actual = {axes.get_title(): list(axes.containers[0].datavalues) for axes in figure.axes}
    assert actual == {"Home (source)": [10, 10, 10], "A": [15, 10, 8], "B": [6, 6, 6]}


def test_site_figure_plots_channel_means_and_hides_images_by_default(completed_sweep):
    results = load_sweep(completed_sweep / "out")
    figures = {figure.name: figure.figure for figure in plot_figures(results, ReportOptions(), None)}
    assert "small-corrections" not in figures
    assert not any(axes.images for axes in figures["small-sites"].axes)
    pixels = np.array([Image.open(path) for path in (completed_sweep / "data/sites/B").rglob("*.png")])
    plotted_means = [float(mean) for mean in figures["small-sites"].axes[2].get_xlabel()[5:].split("/")]
    assert plotted_means == pytest.approx(pixels.mean(axis=(0, 1, 2)), abs=1)


def test_corrections_figure_shows_most_confident_corrected_errors(completed_sweep):
    results = load_sweep(completed_sweep / "out").create_view([], ["A"])
    grid = results.algorithm_grids[1]
    stored = results.load_predictions(results.get_entries("tiny", "shuffled", "t3a")[0].key)
    stored.probabilities[grid.default] = np.eye(3)[stored.labels]  # the cached array: every error is corrected
    probabilities, _, was_correct = load_outcomes(completed_sweep / "out", "source", "A", 0)
    worst_index = np.where(was_correct, 0, probabilities.max(axis=1)).argmax()
    path = load_predictions(completed_sweep / "out", algorithm="source", target="A", seed=0)["path"][worst_index]
    figure = images.plot_corrected_errors(results, grid)
    assert f"A {(~was_correct).sum()} and 0." in figure.caption
    shown = Image.fromarray(np.asarray(figure.figure.axes[0].images[0].get_array())).resize((32, 32))
    assert np.corrcoef(np.ravel(shown), np.ravel(Image.open(path)))[0, 1] > 0.9


def test_featured_algorithm_is_the_preferred_one_or_the_last(fake_output):
    results = load_sweep(fake_output)
    assert [get_featured_algorithm(results, name).label for name in ("tent", "absent", None)] == ["tent", "t3a", "t3a"]


def test_rank_diagram_marks_mean_ranks_and_joins_close_ones(fake_output):
    (ranking,) = compute_rankings(*build_table_groups(load_sweep(fake_output), ReportOptions(metrics=["auc"])))
    (axes,) = plot_rank_diagram(ranking).figure.axes
    means = load_scores(fake_output).query("is_default").pivot_table("auc", "target", "algorithm")
    expected = sorted(stats.rankdata(-means, axis=1).mean(axis=0))
    assert [line.get_xdata()[0] for line in axes.lines[:3]] == pytest.approx(expected)
    assert list(axes.lines[3].get_xdata()) == pytest.approx(expected[::2])
    assert find_indistinguishable_groups([1, 1.5, 2, 2.8, 5], 1.1) == [(0, 2), (2, 3)]


def write_font(path, character):
    """Write a font whose only glyph is a filled square."""
    pen, builder = TTGlyphPen(None), FontBuilder(1000)
    pen.moveTo((0, 0))
    for point in ((0, 900), (900, 900), (900, 0)):
        pen.lineTo(point)
    pen.closePath()
    builder.setupGlyphOrder([".notdef", "square"])
    builder.setupCharacterMap({ord(character): "square"})
    builder.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "square": pen.glyph()})
    builder.setupHorizontalMetrics({".notdef": (1000, 0), "square": (1000, 0)})
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Generated", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)


@pytest.mark.filterwarnings("error")
def test_cjk_name_is_drawn_with_an_installed_font_that_has_it(tmp_path, monkeypatch, caplog):
    results = load_sweep(write_fake_sweep(tmp_path, GRIDS[:1], [make_site("北")]))
    default_fonts = [entry for entry in font_manager.fontManager.ttflist if entry.name.startswith(("DejaVu", "Last"))]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", default_fonts)
    write_font(tmp_path / "font.ttf", "北")
    title_darkness = []
    for system_fonts in ([], [str(tmp_path / "font.ttf")]):
        monkeypatch.setattr(font_manager, "findSystemFonts", lambda paths=system_fonts: paths)
        fonts.find_fallback_families.cache_clear()
        figure, buffer = predictions.plot_class_distributions(results), io.BytesIO()
        figure.save(buffer, "png")
        title_darkness.append((np.array(Image.open(buffer).convert("L"))[:35] < 50).sum())
    fonts.find_fallback_families.cache_clear()
    assert title_darkness[1] > title_darkness[0] + 150
    assert caplog.text.count("no installed font has the characters '北'") == 1
