import csv
import io
import json
import re
from html.parser import HTMLParser

import pytest
from fake_sweeps import make_site, write_fake_sweep
from helpers import collect_csv_rows, run_collect
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from tools import compile_latex, require_executable

from tta_bench.collect.formats import html, latex, markdown, text
from tta_bench.collect.table_layout import FormattedCell, Section, TableLayout
from tta_bench.core.escaping import escape_csv_formula

SPECIAL_NAMES = ["=1+1", "<b>x</b>", "a_b & c%", "../x", "$\\bad{$ [1]"]
SPECIAL_CHARACTERS = st.sampled_from([*"ab1 \\`*_[]<>|&~$#%{}^=+-@\"'/()!:;é"])
NAMES = st.text(SPECIAL_CHARACTERS, min_size=1, max_size=12).map(lambda name: f"x{name}x")


def make_layout(name):
    section = Section(name, [[FormattedCell(name), FormattedCell("1.0")]])
    return TableLayout(name, name, [("", ["Method"]), (name, ["AUC"])], [section], [name])


class ParsedPage(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


@given(NAMES)
def test_html_and_markdown_escape_names(name):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    for render in (
        lambda layout: html.render_html([layout], [], ""),
        lambda layout: parser.render(markdown.render_markdown([layout])),
    ):
        page = ParsedPage(render(make_layout(name)))
        assert page.tags == ParsedPage(render(make_layout("plain"))).tags
        assert name in page.texts


@given(NAMES)
def test_latex_escapes_names(name):
    escapes = r"\\text(backslash|asciitilde|asciicircum|bar|less|greater)\{\}|\\[&%$#_{}]|\{[\[\]*]\}"
    assert not set(re.sub(escapes, "", latex.escape_latex(name))) & set("\\&%$#_{}~^<>|[]")


def test_text_table_is_split_to_fit_a_terminal_and_whole_in_a_file(monkeypatch):
    header = [("", ["Method"]), *((name, ["AUC", "F1"]) for name in "ABC")]
    row = [FormattedCell(value) for value in ["tent", "11.0", "12.0", "21.0", "22.0", "31.0", "32.0"]]
    layout = TableLayout("title", "caption", header, [Section("", [row])])
    assert "tent    11.0  12.0  21.0  22.0  31.0  32.0\n" in text.render_text([layout])
    monkeypatch.setenv("COLUMNS", "30")
    lines = text.render_text([layout]).splitlines()
    assert [line.split() for line in lines if line.startswith("tent")] == [
        ["tent", "11.0", "12.0", "21.0", "22.0"],
        ["tent", "31.0", "32.0"],
    ]
    assert max(map(len, lines)) == 30


def test_one_target_has_no_average_column_and_keeps_the_stars(tmp_path):
    def make_t3a_perfect(record, _):
        if record.algorithm == "t3a":
            record.runs[0].metrics = {"auc": 1, "f1": 1}

    write_fake_sweep(tmp_path, targets=[make_site("A")], seeds=range(6), edit=make_t3a_perfect)
    report = run_collect(tmp_path, "--format", "markdown")
    assert "| Method (tiny) | Settings | A AUC | A F1 |\n" in report
    assert r"| t3a | 1 | **100.0** ± 0.0 \*\* |" in report


@pytest.mark.parametrize(("rule", "expected_count"), [("default", 1), ("oracle", 3)])
def test_settings_column_counts_the_candidates_of_the_rule(fake_output, rule, expected_count):
    assert f"| tent | {expected_count} |" in run_collect(fake_output, "--format", "markdown", "--selection", rule)


@given(st.text(max_size=8))
def test_csv_and_text_escape_formulas_and_control_codes(name):
    assert not escape_csv_formula(name).lstrip().startswith(tuple("=+-@"))
    assert escape_csv_formula(name).endswith(name)
    assert "\x1b" not in text.render_text([make_layout(f"\x1b[31m{name}")])


@pytest.fixture(scope="module")
def special_character_output(tmp_path_factory):
    directory = tmp_path_factory.mktemp("special_characters") / "out"
    return write_fake_sweep(directory, targets=list(map(make_site, SPECIAL_NAMES)), name="../up")


def test_special_characters_are_preserved_in_csv_and_json(special_character_output):
    targets = {row["target"] for row in collect_csv_rows(special_character_output)}
    assert targets == {"'=1+1", *SPECIAL_NAMES[1:], "average"}
    (table,) = json.loads(run_collect(special_character_output, "--format", "json"))
    assert {cell["target"] for cell in table["cells"]} == {*SPECIAL_NAMES, "average"}


def test_figure_files_stay_inside_their_directory(special_character_output):
    run_collect(special_character_output, "--figures", special_character_output / "figures")
    kinds = ["gains", "stream", "sensitivity", "budget", "confidence", "confusion", "reliability", "classes"]
    assert [path.name for path in special_character_output.parent.iterdir()] == ["out"]
    actual = {path.name for path in (special_character_output / "figures").iterdir()}
    assert actual == {f"-up-{kind}.{extension}" for kind in kinds for extension in ("pdf", "png")}


def test_latex_cell_has_rank_deviation_and_stars():
    cell = FormattedCell("1.0", std_text="0.2", rank=1, star_count=2)
    source = latex.render_latex([TableLayout("", "", [("", ["TENT†"])], [Section("", [[cell]])])])
    assert r"\textbf{1.0}$_{\pm 0.2}^{**}$" in source
    assert r"TENT$^\dagger$" in source


def test_latex_document_compiles(special_character_output, tmp_path):
    source = run_collect(special_character_output, "--format", "latex", "--bootstrap", 20)
    (tmp_path / "tables.tex").write_text(source, encoding="utf-8")
    compile_latex(tmp_path / "tables.tex")


def test_latex_tabular_is_one_bare_environment_that_compiles_through_input(all_pairs_output, tmp_path):
    source = run_collect(all_pairs_output, "--format", "latex-tabular", "--baseline", "t3a", "--metric", "auc")
    assert re.findall(r"\\(?:begin|end)\{\w+\}", source) == [r"\begin{tabular}", r"\end{tabular}"]
    assert "AUC against t3a" in source
    (tmp_path / "table.tex").write_text(source, encoding="utf-8")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{%s}\end{document}"
    (tmp_path / "paper.tex").write_text(document % (tmp_path / "table.tex"), encoding="utf-8")
    compile_latex(tmp_path / "paper.tex")


def test_csv_has_released_columns_and_one_row_per_cell(fake_output):
    header, *rows = csv.reader(io.StringIO(run_collect(fake_output, "--format", "csv")))
    expected = (
        "sweep dataset synthetic protocol source backbone stream selection criterion algorithm target metric mean std "
        "n low high rank stars collapsed published difference settings_allowed setting"
    )
    assert header[:24] == expected.split()
    assert len(rows) == 3 * 4 * 2


@pytest.mark.browser
def test_html_report_is_self_contained_and_sorts_switches_and_filters(tmp_path):
    chromium = require_executable("chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    write_fake_sweep(tmp_path, targets=[make_site("A"), make_site("<b>x</b>")])
    (tmp_path / "report.html").write_text(run_collect(tmp_path, "--format", "html"), encoding="utf-8")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        page, events = driver.chromium.launch(executable_path=chromium, args=flags).new_page(), []
        page.on("request", lambda request: events.append(request.url))
        page.on("pageerror", events.append)
        page.goto((tmp_path / "report.html").as_uri())
        section = page.locator("section:visible").first
        assert "selection default" in section.inner_text()
        assert "<b>x</b>" in section.inner_text()
        page.get_by_label("oracle").check()
        assert "selection oracle" in section.inner_text()
        for expected in (["3", "1", "1"], ["1", "1", "3"]):
            section.get_by_role("button", name="Settings").click()
            assert section.locator("td:nth-child(2)").all_inner_texts() == expected

        page.get_by_label("Rows:").fill("TEN, source")
        assert section.locator("td:first-child:visible").all_inner_texts() == ["source", "tent"]
        expected_cell = section.locator("td:nth-child(4):visible").all_inner_texts()
        page.get_by_label("Columns:").fill("A, F1")
        assert section.locator("thead th:visible").all_inner_texts() == ["", "A", "Method", "Settings", "F1"]
        assert section.locator("td:visible").all_inner_texts()[2::3] == expected_cell
        page.get_by_label("Columns:").fill("")
        assert section.locator("thead th:visible").count() == 4 + 8

        assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 0).length") == 8
        assert events == [(tmp_path / "report.html").as_uri()]
