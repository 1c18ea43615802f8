"""Captions and footnotes: how a table was made, and what is missing from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tta_bench.collect.results import SweepResults
from tta_bench.collect.score_table import ScoreRow, ScoreTable
from tta_bench.collect.selection import SELECTION_RULES
from tta_bench.collect.table_layout import (
    Header,
    Section,
    TableLayout,
    format_p_value,
    format_settings,
    format_signed,
)
from tta_bench.metrics import FIRST_REFERABLE_GRADE, METRICS
from tta_bench.storage.sweep_index import FORGETTING, UPPER_BOUND, Role, SiteSummary

SYNTHETIC_DATA_NOTICE = "SYNTHETIC DATA: drawn images, not evidence about real patients."
COLLAPSED_MARK, INACTIVE_MARK = "!", "="
_MAX_LISTED_ITEMS = 12


def join_limited(items: Sequence[str], separator: str = ", ") -> str:
    """Join the first `_MAX_LISTED_ITEMS` items, and count the rest."""
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    return separator.join([*items[:_MAX_LISTED_ITEMS], f"and {omitted_count} more"] if omitted_count > 0 else items)


def create_layout(
    table: ScoreTable,
    header: Header,
    sections: list[Section],
    subtitle: str = "",
    description: str = "",
    notes: Sequence[str] = (),
) -> TableLayout:
    """Return a layout with the heading and caption of `table`, extended by `subtitle` and `description`."""
    results = table.results
    title = f"{results.index.name}: from {results.source_name}, {table.stream} stream, selection {table.rule}"
    if subtitle:
        title += f"; {subtitle}"
    has_intervals = any(cell.interval_text for section in sections for row in section.rows for cell in row)
    caption = format_caption(table, description, has_intervals)
    return TableLayout(title, caption, header, sections, list(dict.fromkeys(notes)), table.rule)


def format_caption(table: ScoreTable, description: str = "", has_intervals: bool = True) -> str:
    """Return a table's caption. `description` replaces the sentences that describe a table of scores."""
    index = table.results.index
    sentences = [
        SYNTHETIC_DATA_NOTICE if index.synthetic else "",
        description,
        f"Dataset {index.dataset}, protocol {index.protocol}.",
        describe_selection(table),
    ]
    if not description:
        has_std = len(index.seeds) > 1
        sentences.append("In percent, mean ± standard deviation over seeds." if has_std else "In percent.")
    sentences += [
        describe_experiment(table.results),
        *_describe_classes(table),
        *(_describe_bootstrap(table) if has_intervals else ()),
        table.reference.describe_data(table.results) if table.reference else "",
    ]
    return " ".join(filter(None, sentences))


def describe_selection(table: ScoreTable) -> str:
    """Return the sentences on the selection rule, and on which labels it used."""
    criterion = table.options.criterion
    criterion_title = "value of each metric" if criterion == "each" else METRICS[criterion].title
    rule_description = SELECTION_RULES[table.rule].description.format(criterion=criterion_title)
    description = f"Selection rule {table.rule}: {rule_description}."
    if table.rule != "leave-one-out":
        return description
    results = table.results
    training_sites = {index.source_name: {site.name for site in index.source} for index in results.indexes}
    sites = dict.fromkeys(
        column.site
        for column in results.columns
        if any(
            other.site != column.site and column.site in training_sites[other.source] for other in results.all_columns
        )
    )
    if not sites:
        return description
    return (
        f"{description} For {join_limited(sorted(sites))}, another column's model was trained on the scored site, so "
        "that site's labels influence the choice indirectly."
    )


def _describe_classes(table: ScoreTable) -> Iterator[str]:
    classes = table.results.index.classes
    metrics = [METRICS[name] for name in table.metrics]
    if len(classes) == 2:
        yield f"The positive class is {classes[1]!r}."
    elif any(metric.is_ordinal for metric in metrics):
        yield f"Classes from least to most severe: {join_limited(classes)}."
    if any(metric.is_referable for metric in metrics):
        yield f"Referable classes: {', '.join(classes[FIRST_REFERABLE_GRADE:])}."


def _describe_bootstrap(table: ScoreTable) -> Iterator[str]:
    if not table.options.resample_count:
        return
    has_patients = {
        column.site: table.results.target_sites[column.target].patients_known for column in table.results.columns
    }
    patient_sites = [site for site, is_known in has_patients.items() if is_known]
    units = f"patients for {', '.join(patient_sites)}" if patient_sites else "images"
    if 0 < len(patient_sites) < len(has_patients):
        units += ", images elsewhere"
    yield (
        f"In brackets: 95% intervals from {table.options.resample_count} resamples of {units}; they leave out the "
        "variation between seeds and between sites."
    )
    if "ece" in table.metrics:
        yield "Resampling inflates a binned ECE, so its intervals are biased upwards."


def describe_experiment(results: SweepResults) -> str:
    """Return the sentences on a sweep's size and source models, with every reduction."""
    index = results.index
    sentences = [f"Seeds: n = {len(index.seeds)}. Source training: {index.training}, {index.image_size} pixels."]
    for backbone, model in index.imported_models.items():
        mean, std = (", ".join(f"{value:g}" for value in values) for values in (model.mean, model.std))
        sentences.append(
            f"{backbone} is an imported model, given {model.preprocess} preprocessing and normalisation with mean "
            f"({mean}) and standard deviation ({std})."
        )
    sources = _describe_samples([*source_index.source for source_index in results.indexes])
    targets = _describe_samples([*source_index.targets for source_index in results.indexes])
    if index.scheme == "fixed":
        samples = ", ".join(filter(None, [sources, targets]))
    else:  # a site is sampled once for each role
        roles = {"as a source": sources, "as a target": targets}
        samples = "; ".join(f"{role}, {sizes}" for role, sizes in roles.items() if sizes)
    if samples:
        sentences.append(f"Reduced to a fixed sample of images: {samples}.")
    if index.overlap_dropped:
        sentences.append("Any target images that overlap other data are dropped (overlap: drop).")
    if index.absent:
        sentences.append(f"Not found, and left out of the averages: {', '.join(index.absent)}.")
    if len(results.algorithm_grids) < len(index.methods):
        sentences.append(f"Methods reported and ranked: {len(results.algorithm_grids)} of {len(index.methods)}.")
    if len(results.columns) < len(results.all_columns):
        sentences.append(f"Targets reported and averaged: {len(results.columns)} of {len(results.all_columns)}.")
    return " ".join(sentences)


def _describe_samples(sites: Sequence[SiteSummary]) -> str:
    sizes = {
        site.base_site or site.name: f"{sum(site.class_counts)} of {site.whole_size}"
        for site in sites
        if sum(site.class_counts) < site.whole_size
    }
    return join_limited([f"{name} {size}" for name, size in sizes.items()])


def list_significance_notes(table: ScoreTable) -> Iterator[str]:
    """Yield the test between the best and the second-best row, for each metric."""
    titles = {row.algorithm_grid.label: row.algorithm_grid.title for row in table.rows}
    for comparison in table.best_against_second:
        yield (
            f"{table.title}, {METRICS[comparison.metric].title}: {titles[comparison.method]} against "
            f"{titles[comparison.other]}, {format_signed(comparison.difference)}. "
            f"Paired t-test: p {format_p_value(comparison.p_pairs)} on {comparison.pairs} (target, seed) pairs, "
            f"p {format_p_value(comparison.p_targets)} on {comparison.targets} target means."
        )


def list_excluded_runs(table: ScoreTable) -> Iterator[str]:
    """Yield a line for each reason why runs are missing, corrupt, stale or failed."""
    results, runs_by_cause = table.results, defaultdict(list)
    roles: list[Role] = ["target", "retention", "validation"] if table.rule == "source-val" else ["target", "retention"]
    column_titles = {(column.source, column.target): column.title for column in results.all_columns}
    for row in table.computed_rows:
        grid = row.algorithm_grid
        for entry in (*results.get_entries(table.backbone, table.stream, grid.label, role) for role in roles):
            location = (
                f"{grid.title} on {column_titles.get((entry.source, entry.target), entry.target)}, seed {entry.seed}"
            )
            if entry.key in results.exclusion_reasons:
                runs_by_cause[f"Missing ({results.exclusion_reasons[entry.key]})"].append(location)
            elif failed_count := sum(run.error is not None for run in results.records[entry.key].runs):
                runs_by_cause["Failed settings (output not finite)"].append(f"{failed_count} of {location}")
        if unselected := [
            column.title for column in results.columns if row.cells[column, table.metrics[0]].settings_index is None
        ]:
            cause = f"No records for the rule {table.rule} to choose by"
            if table.rule == "leave-one-out" and len({column.site for column in results.all_columns}) == 1:
                cause += " (it needs a second target)"
            runs_by_cause[cause].append(f"{grid.title} on {join_limited(unselected)}")
    for cause, locations in runs_by_cause.items():
        yield f"{table.backbone}. {cause}: {join_limited(locations, '; ')}."


def list_footnotes(table: ScoreTable) -> Iterator[str]:
    """Yield the footnotes on a table's targets, rows and marks."""
    index, grids = table.results.index, [row.algorithm_grid for row in table.rows]
    yield from _list_target_notes(table)
    for grid in grids:
        if grid.changed:
            yield f"{grid.title}: the sweep file sets {format_settings(grid.changed)}."
    outside_search = [grid.title for grid in grids if 1 < grid.searched <= grid.default]
    if outside_search and table.rule != "default":
        yield f"The default of {', '.join(outside_search)} is outside its search, so this rule cannot choose it."
    cells = [cell for row in table.rows for cell in row.cells.values()]
    if any(cell.collapsed for cell in cells):
        yield f"{COLLAPSED_MARK} Collapsed: with at least one seed, nearly every image was given the same class."
    if any(cell.inactive for cell in cells):
        yield (
            f"{INACTIVE_MARK} No effect: with at least one seed, the method selected no sample, made no update, or "
            "gave the same predictions as without its updates."
        )
    if "pairwise-auc" in table.metrics and (rows := [row for row in table.rows if _has_zero_probability(table, row)]):
        yield (
            f"Pairwise AUC: {', '.join(row.algorithm_grid.title for row in rows)} gave probabilities of exactly 0 "
            "(hard votes or underflow), whose log ratios are infinite and count as ties with each other."
        )
    if any(column.target == FORGETTING for column in table.columns):
        yield "Forgetting: the source model's score on its validation images, less the method's after the last site."
        if fitted := [grid.title for grid in grids if grid.fitted_on_validation]:
            yield f"Forgetting is understated for {', '.join(fitted)}, whose statistics come from those images."
    if table.backbone in index.one_model and len(index.seeds) > 1:
        yield f"{table.backbone}: all seeds share one checkpoint and vary only the order, so there is no test on pairs."
    if table.reference:
        yield from table.reference.list_footnotes(grids)
    if any(grid.algorithm == UPPER_BOUND for grid in grids):
        yield "The upper bound is fine-tuned on the target's labels, in five folds, and is not ranked."


def _list_target_notes(table: ScoreTable) -> Iterator[str]:
    results = table.results
    sites = {column.target: column.site for column in results.columns}
    counts_by_site = {sites[target]: counts for target, counts in results.get_class_counts(table.stream).items()}
    for site, counts in counts_by_site.items():
        absent = [name for name, count in zip(results.index.classes, counts, strict=True) if not count]
        if len(absent) == len(counts) - 1:
            yield f"{site} has one class only, so it has no AUC; an average leaves out what is undefined."
        elif absent:
            yield f"{site} has no image of class {join_limited(absent)}; its AUC covers the classes present."
    if len({column.site for column in results.columns}) < len(results.columns):
        yield "Columns that score the same site have the same patients, so the tests count that site as one target."
    if table.subgroup:
        yield (
            "Settings are selected on whole targets. A group's average leaves out the targets on which it has no "
            "images or the metric is undefined."
        )


def _has_zero_probability(table: ScoreTable, row: ScoreRow) -> bool:
    for column in table.results.columns:
        cell = row.cells[column, "pairwise-auc"]
        for predictions in filter(None, map(table.results.load_predictions, cell.record_keys.values())):
            if not predictions.probabilities[cell.settings_index].all():
                return True
    return False


def list_all_notes(tables: Sequence[ScoreTable]) -> list[str]:
    """Return the tests, then the excluded runs, then the footnotes of all `tables`."""
    sources = (list_significance_notes, list_excluded_runs, list_footnotes)
    return [note for list_notes in sources for table in tables for note in list_notes(table)]
