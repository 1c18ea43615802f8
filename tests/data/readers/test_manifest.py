"""Manifests as spreadsheet programs and people save them."""

import io
import re
from zipfile import ZipFile

import openpyxl
import pytest
from dataset_helpers import (
    MANIFEST_HEADER,
    format_table,
    load_content_keys,
    load_test_dataset,
    make_patient_rows,
    write_manifest,
)
from helpers import make_image

from tta_bench.core.errors import InputError

ROWS = [
    ["img/007.png", "0", "Home", "01"],
    ["img/1e5.png", "2", "Home", "01"],
    ["img/Œil é.png", "1", "Home", ""],
    ["img/a, b.png", "2", "São Paulo", "P7"],
    ["img/12.png", "0", "São Paulo", "P8"],
]
TABLE = [MANIFEST_HEADER, *ROWS]


def map_column(column_index, function):
    rows = ([*row[:column_index], function(row[column_index]), *row[column_index + 1 :]] for row in ROWS)
    return [MANIFEST_HEADER, *rows]


@pytest.fixture
def manifest_directory(tmp_path):
    (tmp_path / "img").mkdir()
    for index, row in enumerate(ROWS):
        make_image(index).save(tmp_path / row[0])
    write_manifest(tmp_path, ROWS, name="clean.csv")
    return tmp_path


SAVED_FORMS = {
    "bom and crlf": format_table(TABLE, line_ending="\r\n").encode("utf-8-sig"),
    "carriage returns": format_table(TABLE, line_ending="\r").encode(),
    "semicolons, windows-1252": format_table([["sep=", ""], *TABLE], ";").encode("cp1252"),
    "tabs, utf-16": format_table(TABLE, "\t").encode("utf-16"),
    "padded headers": format_table([[" Path ", "LABEL", "Site ", "Patient ID"], *ROWS]).encode(),
    "title and blank rows": format_table([["Images", "2026"], [], TABLE[0], [""] * 4, *ROWS, [], [" "]]).encode(),
    "repeated header": format_table([*TABLE[:3], MANIFEST_HEADER, *TABLE[3:]]).encode(),
    "other order, more columns": format_table([["x", *row[::-1], ""] for row in [TABLE[0], *ROWS[::-1]]]).encode(),
    "multi-line notes": format_table(
        [[*TABLE[0], "note"], *([*row, "dark, blurred\nretake, left"] for row in ROWS)]
    ).encode(),
    "backslashes": format_table(map_column(0, lambda path: ".\\" + path.replace("/", "\\"))).encode(),
    "other case": format_table(map_column(0, str.upper)).encode(),
    "no extension": format_table(map_column(0, lambda path: path.removesuffix(".png"))).encode(),
    "decomposed accents": format_table(TABLE).replace("é", "e\u0301").replace("ã", "a\u0303").encode(),
    "decimal grades": format_table(map_column(1, lambda grade: grade + ".0")).encode(),
    "decimal commas": format_table(map_column(1, lambda grade: grade + ",00"), ";").encode(),
    "full-width digits": format_table(map_column(1, lambda grade: chr(0xFF10 + int(grade)))).encode(),
    "utf-8 in two scripts": format_table([["磊岸购救"], *TABLE]).encode(),
    "placeholder patient": format_table(map_column(3, lambda patient: patient or "N/A")).encode(),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_saved_manifest_equals_clean_manifest(manifest_directory, form):
    (manifest_directory / "saved.csv").write_bytes(SAVED_FORMS[form])
    expected = load_content_keys(manifest_directory, manifest="clean.csv")
    assert list(expected[1]) == ["Home", "São Paulo"]
    assert load_content_keys(manifest_directory, manifest="saved.csv") == expected


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("file,label,site\n", "no line names the columns path, label, site; the nearest is 'file, label, site'"),
        ("path,label,label,site\n", "'label' appears 2 times"),
        ("path,label,site\nimg/a, b.png,1,Home\n", "line 2: more cells than columns"),
        ("path,label,site\nimg/12.png,1,\n", "line 2 has no site"),
        ("path,label,site\nimg/12.png,NA,Home\nx,0,B\n", "line 2: 'img/12.png' has no label"),
        ("path,label,site\n\nimg/7.png,1,Home\nx,0,B\n", "line 3: 'img/7.png' not found"),
        ("path,label,site\nimg/12.png,1,Home\nimg/12.png,2,Home\nx,0,B\n", "on line 2 too, there with the label '1'"),
        ("path,label,site,patient\nimg/12.png,1,Home,#REF!\nx,0,B\n", "line 2: .* spreadsheet error '#REF!'"),
        ('path,label,site,note\nimg/12.png,1,Home,"open\nimg/007.png,0,B,x\n', "line 2: .* quotation mark"),
    ],
)
def test_ambiguous_manifest_is_rejected_with_cause(manifest_directory, table, message):
    (manifest_directory / "invalid.csv").write_text(table)
    with pytest.raises(InputError, match=message):
        load_test_dataset(manifest_directory, manifest="invalid.csv")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("column_index", [0, 2, 4])
@pytest.mark.parametrize("notes", [{3: '"', 7: '"'}, {3: '"', 4: '"'}, {3: '"'}, {3: '"see', 5: 'above"'}], ids=str)
def test_stray_quotes_that_span_rows_are_rejected_with_line_number(tmp_path, separator, column_index, notes):
    rows = [MANIFEST_HEADER.copy(), *make_patient_rows(tmp_path)]
    for index, row in enumerate(rows):
        row.insert(column_index, notes.get(index, "") if index else "note")
    (tmp_path / "manifest.csv").write_text(format_table(rows, separator))
    with pytest.raises(InputError, match=r"line 4: .*ditto mark"):
        load_test_dataset(tmp_path, manifest="manifest.csv")


@pytest.mark.parametrize("mark", ['""""', "〃", "''", "ditto", "\u201d"])
def test_ditto_mark_in_patient_column_is_rejected(tmp_path, mark):
    rows = make_patient_rows(tmp_path)
    rows[1][3] = mark
    with pytest.raises(InputError, match="line 3: the column 'patient' has the ditto mark"):
        load_test_dataset(tmp_path, manifest=write_manifest(tmp_path, rows))


def list_directory_rows(data_directory):
    paths = sorted((data_directory / "sites").rglob("*.png"), reverse=True)
    return [[str(path.relative_to(data_directory)), path.parent.name, path.parent.parent.name] for path in paths]


@pytest.mark.parametrize(
    ("label", "site", "message"),
    [
        ("0", "Home.", "line 2: the site 'Home.' looks like a typo of 'Home'"),
        ("0", "<b>Home</b>", "looks like a typo of 'Home'"),
        ("about 0", "Home", "'about 0' is not a number"),
        ("#DIV/0!", "Home", "line 2: .* has no label"),
    ],
)
def test_manifest_rejects_misspelled_site_and_class_names(data_directory, label, site, message):
    rows = list_directory_rows(data_directory)
    rows[0][1:] = label, site
    with pytest.raises(InputError, match=message):
        load_test_dataset(data_directory, manifest=write_manifest(data_directory, rows), targets="A")


def test_manifest_and_directories_give_equal_sites(data_directory):
    manifest = write_manifest(data_directory, list_directory_rows(data_directory))
    assert load_content_keys(data_directory, manifest=manifest) == load_content_keys(data_directory, folder="sites")


def test_manifest_of_one_site_extends_directory_sites(data_directory):
    make_image(999).save(data_directory / "new.png")
    (data_directory / "new.csv").write_text("A title\nFile;Grade\nnew.png;2\n")
    config = {"folder": "sites", "manifest": "new.csv"}
    with pytest.raises(InputError, match=r"nearest is 'File, Grade'.*dataset\.columns"):
        load_test_dataset(data_directory, **config)
    columns = {"path": "file", "label": "grade"}
    target = load_test_dataset(data_directory, **config, columns=columns, site="New").targets[-1]
    assert (target.name, target.labels.tolist()) == ("New", [2])


def test_workbook_table_is_found_on_exactly_one_sheet(manifest_directory):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Images")
    sheet.append(["A title"])
    sheet.append(["File", "Grade", "Hospital", "patient"])
    for path, grade, site, patient in ROWS:
        sheet.append([path, float(grade), site, patient])
    workbook.save(manifest_directory / "a.xlsx")
    config = {"manifest": "a.xlsx", "columns": {"path": "file", "label": "grade", "site": "hospital"}}
    expected = load_content_keys(manifest_directory, manifest="clean.csv")
    assert load_content_keys(manifest_directory, **config) == expected
    workbook.copy_worksheet(sheet)
    workbook.save(manifest_directory / "a.xlsx")
    with pytest.raises(InputError, match="each have these columns"):
        load_test_dataset(manifest_directory, **config)


@pytest.fixture
def workbook(tmp_path):
    """The workbook of `make_patient_rows`. tmp_path has the same table as manifest.csv."""
    rows = make_patient_rows(tmp_path)
    write_manifest(tmp_path, rows)
    workbook = openpyxl.Workbook()
    for row in [MANIFEST_HEADER, *rows]:
        workbook.active.append(row)
    return workbook


def save_workbook(workbook, directory, member_name=None, pattern=b"", replacement=b""):
    """Save a workbook with one substitution in one member of its archive, and return its name."""
    content = io.BytesIO()
    workbook.save(content)
    with ZipFile(content) as original, ZipFile(directory / "manifest.xlsx", "w") as archive:
        for name in original.namelist():
            member = original.read(name)
            if name == member_name:
                member, replacement_count = re.subn(pattern, replacement, member, count=1)
                assert replacement_count == 1
            archive.writestr(name, member)
    return "manifest.xlsx"


def assert_equal_to_csv(directory, manifest):
    assert load_content_keys(directory, manifest=manifest) == load_content_keys(directory, manifest="manifest.csv")


def test_workbook_merged_cells_are_filled(workbook, tmp_path):
    for row_number in range(2, 26, 2):
        workbook.active.merge_cells(f"B{row_number}:B{row_number + 1}")
        workbook.active.merge_cells(f"D{row_number}:E{row_number + 1}")
    workbook.active.merge_cells("C2:C17")
    workbook.active.merge_cells("C18:C40")
    assert_equal_to_csv(tmp_path, save_workbook(workbook, tmp_path))


def test_csv_export_of_merged_patient_cells_is_rejected(tmp_path):
    rows = make_patient_rows(tmp_path)
    for row in rows[1::2]:
        row[3] = ""
    with pytest.raises(InputError, match=r"line 3: .*merged cells"):
        load_test_dataset(tmp_path, manifest=write_manifest(tmp_path, rows))


@pytest.mark.parametrize("result", [b"<v/>", b"", b"<v>0</v>"], ids=["empty", "absent", "placeholder"])
def test_workbook_formula_without_result_is_rejected(workbook, tmp_path, result):
    workbook.active["D3"] = "=D2"
    manifest = save_workbook(
        workbook, tmp_path, "xl/worksheets/sheet1.xml", rb"</f>.*?</c>", b"</f>" + result + b"</c>"
    )
    with pytest.raises(InputError, match="line 3: the column 'patient' has a formula without a stored result"):
        load_test_dataset(tmp_path, manifest=manifest)


def test_workbook_formula_is_accepted_with_result_or_in_unused_column(workbook, tmp_path):
    workbook.active["D3"] = "=D2"
    workbook.active["E1"], workbook.active["E4"] = "total", "=SUM(B2:B3)"
    cell = b'<c r="D3" t="str"><f>D2</f><v>P0</v></c>'
    assert_equal_to_csv(
        tmp_path, save_workbook(workbook, tmp_path, "xl/worksheets/sheet1.xml", rb'<c r="D3".*?</c>', cell)
    )


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (rb"<fill>.*?</fill>", b"<fill/>"),
        (rb'<family val="2"', b'<family val="34"'),
        (rb"<color [^>]*>", b'<color rgb="0F0"/>'),
        (rb"<cellStyle ", b'<cellStyle biltinId="0" '),
        (rb"</styleSheet>", b""),
    ],
)
def test_workbook_with_nonstandard_stylesheet_is_read(workbook, tmp_path, pattern, replacement):
    assert_equal_to_csv(tmp_path, save_workbook(workbook, tmp_path, "xl/styles.xml", pattern, replacement))


def test_workbook_with_malformed_sheet_is_rejected_by_name(workbook, tmp_path):
    manifest = save_workbook(workbook, tmp_path, "xl/worksheets/sheet1.xml", rb'<row r="3"', b'<row r="x"')
    with pytest.raises(InputError, match=r"manifest\.xlsx is not a readable workbook"):
        load_test_dataset(tmp_path, manifest=manifest)
