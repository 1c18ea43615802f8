import numpy as np
import pytest
from fake_sweeps import load_sweep, make_grid, write_fake_sweep

from tta_bench.collect.scores import load_scores
from tta_bench.paper.ablation_figures import plot_ensemble_size, plot_filter_comparison, plot_grid_gains


@pytest.fixture(scope="module")
def ablation_output(tmp_path_factory):
    settings = [{"members": members, "neighbours": count, "filter": "kmeans"} for members in (5, 1) for count in (1, 2)]
    grids = [
        make_grid("source"),
        make_grid("funotta", settings[:1], label="No alignment", changed={"alignment_weight": 0}),
        make_grid("funotta", settings),
        make_grid("funotta", [settings[0] | {"filter": "entropy"}], label="Entropy", changed={"filter": "entropy"}),
    ]
    return write_fake_sweep(tmp_path_factory.mktemp("ablations"), grids)


def test_grid_figure_medians_are_gains_over_all_settings_and_seeds(ablation_output):
    scores = load_scores(ablation_output).set_index(["algorithm", "target", "seed"])["auc"]
    expected = (scores["funotta"] - scores["source"]).groupby("target").median()
    axes = plot_grid_gains(load_sweep(ablation_output)).figure.axes[0]
    medians = [line.get_ydata()[0] for line in axes.lines[4::6]]  # a box has two whiskers, two caps, a median, fliers
    np.testing.assert_allclose(medians, expected)


def test_ensemble_figure_plots_mean_score_by_member_count(ablation_output):
    expected = load_scores(ablation_output).query("algorithm == 'funotta'").pivot_table("f1", "target", "members")
    axes = plot_ensemble_size(load_sweep(ablation_output)).figure.axes[1]
    assert list(axes.lines[0].get_xdata()) == ["1", "5"]
    np.testing.assert_allclose([line.get_ydata() for line in axes.lines], expected)


def test_filter_figure_compares_rows_that_differ_only_in_filter(ablation_output):
    means = load_scores(ablation_output).query("is_default").pivot_table("auc", "target", "algorithm")
    axes = plot_filter_comparison(load_sweep(ablation_output)).figure.axes[0]
    bars = {container.get_label(): container for container in axes.containers}
    np.testing.assert_allclose(bars["entropy filter"].datavalues, means["Entropy"])
    np.testing.assert_allclose(bars["kmeans filter"].datavalues, means["funotta"])
