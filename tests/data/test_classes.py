"""Class names, their order of severity, and the positive class."""

import pytest
from dataset_helpers import load_test_dataset, make_patient_rows, write_manifest

from tta_bench.core.errors import InputError
from tta_bench.data.class_order import infer_severity_order, sort_class_names
from tta_bench.data.labels import find_multi_labels, find_probable_typos

DR_OUTPUTS = ["Mild", "Moderate", "No_DR", "Proliferate_DR", "Severe"]
DR_GRADES = ["No_DR", "Mild", "Moderate", "Severe", "Proliferate_DR"]


def load_with_labels(directory, labels, **config):
    """Load a manifest whose image `<index>.png` has the label `labels[index % len(labels)]`."""
    rows = [[row[0], labels[index % len(labels)], *row[2:]] for index, row in enumerate(make_patient_rows(directory))]
    return load_test_dataset(directory, manifest=write_manifest(directory, rows), **config)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["10", "2", "1.0", "01"], ["1", "2", "10"]),
        (["0.5", "0.25", "1", "0,75"], ["0.25", "0.5", "0,75", "1"]),
        (["0.5", "0.50", "-1", "-2", "0"], ["-2", "-1", "0", "0.50"]),
        (["cdr 0.5", "cdr 0.25"], ["cdr 0.25", "cdr 0.5"]),
        (["glaucoma", "normal"], ["normal", "glaucoma"]),
        (["nonproliferative", "normal"], ["normal", "nonproliferative"]),
        (["nodule", "cyst"], ["cyst", "nodule"]),
        (["grade 10", "Grade 2", "grade 2"], ["grade 2", "grade 10"]),
    ],
)
def test_sort_class_names_orders_numbers_by_value_and_healthy_first(labels, expected):
    assert sort_class_names(labels) == expected


@pytest.mark.parametrize(
    "expected",
    [
        ["nodr", "dr"],
        ["No_DR", "DR"],
        ["NoDR", "DR"],
        ["normal", "abnormal"],
        ["healthy", "unhealthy"],
        ["healthy", "not healthy"],
        ["well", "unwell"],
        ["non-glaucoma", "glaucoma"],
        ["uninfected", "parasitized"],
        ["benign", "malignant"],
        ["benign", "melanoma"],
        ["benign tumor", "malignant tumor"],
        ["ok", "not ok"],
        ["stable", "unstable"],
        ["unruptured", "ruptured"],
        ["covid negative", "covid positive"],
        ["1_normal", "0_glaucoma"],
        ["FALSE", "TRUE"],
        ["0.25", "0.5"],
        ["-1", "1"],
        ["class 0", "class 1"],
        ["normal", "stage 1", "stage 2"],
        ["No DR", "Mild NPDR", "Moderate NPDR", "Severe NPDR", "PDR"],
        DR_GRADES,
    ],
    ids=str,
)
def test_severity_order_is_inferred_from_unambiguous_names(expected):
    assert infer_severity_order(expected) == expected
    assert infer_severity_order(expected[::-1]) == expected


@pytest.mark.parametrize(
    "classes",
    [
        ["ill", "well"],
        ["benign", "normal"],
        ["benign", "notumor"],
        ["benign", "non-cancer"],
        ["benign", "clear"],
        ["melanoma", "nevus"],
        ["nonproliferative", "mild"],
        ["normal tension glaucoma", "cataract"],
        ["mild glaucoma", "severe cataract"],
        ["normal", "AMD", "DR"],
        ["type 1", "type 2", "type 3"],
    ],
    ids=str,
)
def test_severity_order_is_unknown_for_ambiguous_names(classes):
    assert infer_severity_order(classes) is None


def test_inferred_positive_class_is_last(tmp_path):
    assert load_with_labels(tmp_path, ["dr", "nodr"]).classes == ["nodr", "dr"]


@pytest.mark.parametrize("classes", [["well", "ill"], ["normal", "benign"]])
def test_uncertain_positive_class_requires_classes(tmp_path, classes):
    with pytest.raises(InputError, match=r"positive class .* dataset\.classes"):
        load_with_labels(tmp_path, classes)
    assert load_with_labels(tmp_path, classes, classes=classes).classes == classes


@pytest.mark.parametrize(
    ("outputs", "config", "expected_classes", "expected_graded"),
    [
        (DR_OUTPUTS, {}, DR_GRADES, True),
        (["glaucoma", "normal"], {}, ["normal", "glaucoma"], True),
        (["1", "10", "2"], {}, ["1", "2", "10"], True),
        (["dense", "fatty", "scattered"], {}, ["dense", "fatty", "scattered"], False),
        (
            ["dense", "fatty", "scattered"],
            {"grades": ["Fatty", "Scattered", "Dense"]},
            ["fatty", "scattered", "dense"],
            True,
        ),
    ],
)
def test_checkpoint_output_order_is_separate_from_severity_order(
    tmp_path, outputs, config, expected_classes, expected_graded
):
    loaded_dataset = load_with_labels(tmp_path, outputs, classes=outputs, has_imported_checkpoint=True, **config)
    assert (loaded_dataset.classes, loaded_dataset.graded) == (expected_classes, expected_graded)
    assert loaded_dataset.output_classes == outputs
    site = loaded_dataset.source[0]
    for path, label in zip(site.paths, site.labels, strict=True):
        index = int(path.rpartition("/")[2].removesuffix(".png"))
        assert loaded_dataset.classes[label] == outputs[index % len(outputs)]


@pytest.mark.parametrize(
    ("classes", "expected_graded"),
    [(DR_GRADES, True), (["fatty", "scattered", "dense"], True), (DR_OUTPUTS, False), (["AMD", "normal", "DR"], False)],
)
def test_listed_classes_are_graded_unless_names_contradict_order(tmp_path, classes, expected_graded):
    loaded_dataset = load_with_labels(tmp_path, classes, classes=classes)
    assert (loaded_dataset.classes, loaded_dataset.graded) == (classes, expected_graded)


def test_grades_must_be_a_permutation_of_classes(tmp_path):
    with pytest.raises(InputError, match=r"dataset\.grades is \[No_DR, Mild\]"):
        load_with_labels(tmp_path, DR_OUTPUTS, classes=DR_OUTPUTS, grades=DR_GRADES[:2])


@pytest.mark.parametrize(
    ("single_labels", "expected"),
    [
        (["DR"], {"AMD|DR", "DR|AMD"}),
        (["normal"], {"AMD;DR"}),
        (["AMD", "normal"], {"AMD, DR", "AMD + glaucoma", "AMD/cataract", "DR and AMD"}),
        (["normal"], {"AMD,DR", "DR,AMD"}),
        (["['DR']"], {"['AMD', 'DR']"}),
        (["0", "1", "2"], {"1,2", "0 2"}),
        (["AMD", "DR"], {"AMD_DR", "AMD-DR", "AMD:DR", "AMD\\DR", "AMD.DR", "AMD\nDR"}),
        (["normal"], {"AMD_DR", "DR_AMD"}),
        (["DR", "No_DR", "non-DR", "COVID-19", "T-shirt/top", "mild DR", "-1", "1", "1e-1"], set()),
        (["0", "0,5", "1", "1.5"], set()),
        (["DR", "no DR", "mild/moderate", "pneumonia, viral", "pneumonia, bacterial", "ER+", "ER-"], set()),
    ],
)
def test_find_multi_labels_returns_lists_of_classes(single_labels, expected):
    assert find_multi_labels([*single_labels, *expected]) == expected


def test_multi_label_source_is_rejected_unless_listed_as_classes(tmp_path):
    with pytest.raises(InputError, match=r"'AMD\|DR' is multi-label"):
        load_with_labels(tmp_path, ["AMD|DR", "DR|AMD", "DR"])
    gleason_scores = ["3+3", "3+4", "4+3"]
    assert load_with_labels(tmp_path, gleason_scores, classes=gleason_scores).classes == gleason_scores


def test_find_probable_typos_ignores_rare_numbered_class():
    assert find_probable_typos({"grade 3": 50, "grade 4": 1, "mild": 9, "mlid": 1, "severe": 2}) == {"mlid": "mild"}
