"""Excel workbooks give the tokens of the table that they show."""

import csv
import io
import re
import warnings
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openpyxl.styles.numbers import BUILTIN_FORMATS

from tests.data.helpers import answers, decoded, prepare, refusal
from tuner.data.readers.number_formats import UnknownFormat, shown

MOMENT = datetime(2024, 3, 4, 15, 6, 7)
# The texts are those of LibreOffice 7.4's CSV export, in US English, without the spaces around them.
SHOWN = [
    (2134, "00000", "02134"),
    (42, "General", "42"),
    (42.0, "General", "42"),
    (0.1 + 0.2, "General", "0.3"),
    (123456789012, "General", "123456789012"),
    (-1.5, "@", "-1.5"),
    (1234.5, "#,##0.00", "1,234.50"),
    (2.675, "0.00", "2.68"),
    (0.5, "#.00", ".50"),
    (1.5, "0.0##", "1.5"),
    (0.256, "0.0%", "25.6%"),
    (-1234.5, '"$"#,##0.00', "-$1,234.50"),
    (-1234, "#,##0_);[Red](#,##0)", "(1,234)"),
    (-1234.5, BUILTIN_FORMATS[44], "$(1,234.50)"),
    (0, '0.00;-0.00;"none"', "none"),
    (1234.5, "#,##0.00\\ [$€-407]", "1,234.50 €"),
    (1234567, '0.0,,"M"', "1.2M"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.00099999, "0.00E+00", "1.00E-03"),
    (12345, "##0.0E+0", "12.3E+3"),
    (12345678, "000-00-0000", "012-34-5678"),
    (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
    (2125551234, "[<=9999999]###-####;(###) ###-####", "(212) 555-1234"),
    (7, 'General" kg"', "7 kg"),
    ("a", '"<"@">"', "<a>"),
    ("007", "0.00", "007"),
    (True, "General", "TRUE"),
    (MOMENT, "yyyy-mm-dd", "2024-03-04"),
    (MOMENT, "dd/mm/yy hh:mm", "04/03/24 15:06"),
    (MOMENT, "[$-409]dddd\\,\\ mmmm\\ d\\,\\ yyyy;@", "Monday, March 4, 2024"),
    (MOMENT, "d-mmm-yy h:mm:ss AM/PM", "4-Mar-24 3:06:07 PM"),
    (date(2024, 3, 4), "dd.mm.yyyy", "04.03.2024"),
    (time(0, 5, 9, 250_000), "mm:ss.00", "05:09.25"),
    (timedelta(hours=30, minutes=5), "[h]:mm:ss", "30:05:00"),
]


def workbook(path, **sheets):
    """A cell is a value, or a value and its number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for number, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                value, number_format = cell if isinstance(cell, tuple) else (cell, None)
                written = sheet.cell(number, column, value)
                written.number_format = number_format or written.number_format
    book.save(path)
    return path


def edited(path, pattern, replacement, part="xl/worksheets/sheet1.xml"):
    """For what openpyxl does not write, such as a formula's value."""
    with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            text, count = (
                re.subn(pattern, replacement, old.read(name).decode()) if name == part else (old.read(name), 1)
            )
            assert count
            new.writestr(name, text)
    return path


def stored(path, cell, value, kind="n"):
    return edited(path, f'<c r="{cell}"[^>]*>(<f>.*?</f>).*?</c>', rf'<c r="{cell}" t="{kind}">\1<v>{value}</v></c>')


def clean_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["question", "answer"], *rows])
    return path


def test_cells_are_read_as_they_are_shown(model, tmp_path):
    rows = [[f"q{number}", (value, number_format)] for number, (value, number_format, _) in enumerate(SHOWN)]
    path = workbook(tmp_path / "a.xlsx", rows=[["question", "answer"], *rows])
    assert answers(prepare(model, path)) == [f"{text}<|im_end|>" for _, _, text in SHOWN]


@given(st.decimals(-(10**9), 10**9, places=4))
def test_a_number_is_rounded_and_grouped_as_python_does(number):
    rounded = number.quantize(Decimal("0.01"), ROUND_HALF_UP) + 0
    assert shown(float(number), "#,##0.00") == f"{rounded:,}"


@given(st.text('0#?.,%;Ee+-/@"\\_*[]<=$hmsdy ', max_size=12), st.sampled_from([0, -1.5, 1e300, 1e-300, "a", MOMENT]))
def test_any_format_gives_text_or_is_unknown(number_format, value):
    try:
        assert isinstance(shown(value, number_format), str)
    except UnknownFormat:
        assert re.search("[/Ee]", number_format)


def test_a_sheet_as_people_keep_it_gives_the_tokens_of_a_clean_csv(model, tmp_path, said):
    rows = [
        [None, "Tickets, spring 2024"],
        [],
        [None, "Question ", "Answer", "Checked by"],
        [None, "Zip code?", (2134, "00000"), "x"],
        [],
        [None, "When?", (date(2024, 3, 4), "mm-dd-yy")],
        [None, "Sum?", "=20+22", '=IF(1,"",1)', "a remark beside the table"],
        [None, "Two_x000D_\nlines?", " Grüße "],
    ]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me first"], ["Ask the support team"]], tickets=rows, empty=[])
    for pattern, replacement in [
        ('<c r="C7".*?</c>', '<c r="C7"><f>20+22</f><v>42</v></c>'),
        ('<c r="D7".*?</c>', '<c r="D7" t="str"><f>IF(1,"",1)</f><v></v></c>'),
        ('<dimension ref="[^"]*"', '<dimension ref="A1"'),
    ]:
        edited(path, pattern, replacement, "xl/worksheets/sheet2.xml")
    table = [["Zip code?", "02134"], ["When?", "2024-03-04"], ["Sum?", "42"], ["Two\nlines?", "Grüße"]]
    assert decoded(prepare(model, path)) == decoded(prepare(model, clean_csv(tmp_path / "a.csv", table)))
    assert "above the table's header" in said.text and "year-month-day (" + f"{path}, row 6)" in said.text


def test_a_cell_that_is_merged_over_rows_counts_for_each(model, tmp_path):
    path = workbook(tmp_path / "a.xlsx", rows=[["question", "answer"], ["a", "billing"], ["b"], ["c", "web"]])
    edited(path, "</sheetData>", '</sheetData><mergeCells><mergeCell ref="B2:B3"/></mergeCells>')
    assert answers(prepare(model, path)) == ["billing<|im_end|>", "billing<|im_end|>", "web<|im_end|>"]


@pytest.mark.parametrize(
    ("cell", "edit", "named"),
    [
        ("=1+1", None, "Cell B3 has a formula with no stored value"),
        ("=1+1", ("B3", 0), "Cell B3 has a formula with no stored value"),  # as XlsxWriter leaves it
        ("=NA()", ("B3", "#N/A", "e"), "Cell B3 shows the error #N/A"),
        ((1.5, "# ?/?"), None, "Cell B3 has a number format that is not read"),
        ((MOMENT, "[$-407]mmmm"), None, "Cell B3 has a number format that is not read"),
    ],
)
def test_a_cell_whose_text_is_unknown_is_refused_by_name(model, tmp_path, cell, edit, named):
    path = workbook(tmp_path / "a.xlsx", rows=[["question", "answer", "other"], ["a", "b", "c"], ["d", cell, "e"]])
    if edit:
        stored(path, *edit)
    assert f"a.xlsx, row 3: {named}" in refusal(model, path)
    assert (
        len(answers(prepare(model, path, "dataset.column_map={completion: other}", "dataset.columns=[question]"))) == 2
    )


@pytest.mark.parametrize(
    ("header", "keys"),
    [
        (["question", "Team"], ["dataset.column_map={completion: team}", "dataset.columns=[question]"]),
        (["question", None, "by"], ["dataset.column_map={completion: column 2}"]),
        (["question", "answer"], ["dataset.transform=copy.copy", "dataset.columns=[question]"]),
    ],
    ids=["another case", "no name", "transform"],
)
def test_such_a_cell_is_refused_however_its_column_is_read(model, tmp_path, header, keys):
    rows = [header, ["a", "=1+1"]]
    assert "Cell B2 has a formula" in refusal(model, workbook(tmp_path / "a.xlsx", rows=rows), *keys)


def test_such_a_cell_is_skipped_in_every_row_that_it_is_merged_over(model, tmp_path):
    path = workbook(tmp_path / "a.xlsx", rows=[["question", "answer"], ["a", "=1+1"], ["b"], ["c", "web"]])
    edited(path, "</sheetData>", '</sheetData><mergeCells><mergeCell ref="B2:B3"/></mergeCells>')
    assert answers(prepare(model, path, "dataset.on_error=skip", "dataset.max_skipped=0.9")) == ["web<|im_end|>"]


def test_a_sheet_of_nothing_but_such_formulas_is_not_taken_for_empty(model, tmp_path):
    header = ["question", "answer"]
    path = workbook(tmp_path / "a.xlsx", raw=[header, ["a", "b"]], clean=[header, ["=TRIM(raw!A2)", "=raw!B2"]])
    assert "Several sheets hold rows" in refusal(model, path)
    assert "Cell A2 has a formula" in refusal(model, path, "dataset.sheet=clean")


def test_only_what_a_spreadsheet_escapes_is_unescaped(model, tmp_path):
    rows = [["question", "answer"], ["a", "photo_x1024_b.png"], ["b", "ok _xD83D__xDE00_"]]
    found = answers(prepare(model, workbook(tmp_path / "a.xlsx", rows=rows)))
    assert found == ["photo_x1024_b.png<|im_end|>", "ok \N{GRINNING FACE}<|im_end|>"]


def test_drop_down_lists_and_a_border_to_the_sheets_edge_change_nothing(model, tmp_path):
    path = workbook(tmp_path / "a.xlsx", rows=[["question", "answer"], ["a", "b"]])
    edited(path, "</row>", '<c r="XFD1" s="0"/></row>')
    edited(path, "</worksheet>", '<extLst><ext uri="{CCE6A557-97BC-4b89-ADB6-D9C93CAAB3DF}"/></extLst></worksheet>')
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert answers(prepare(model, path)) == ["b<|im_end|>"]


def test_a_zero_that_excel_calculated_is_read(model, tmp_path):
    path = stored(workbook(tmp_path / "a.xlsx", rows=[["question", "answer"], ["a", "=1-1"]]), "B2", 0)
    edited(path, ' fullCalcOnLoad="1"', "", "xl/workbook.xml")
    assert answers(prepare(model, path)) == ["0<|im_end|>"]


def test_one_of_several_sheets_is_chosen_by_name(model, tmp_path):
    sheets = {name: [["question", "answer"], [f"{name}?", name]] for name in ("Spring", "2024")}
    path = workbook(tmp_path / "a.xlsx", **sheets)
    assert "Several sheets hold rows: 'Spring', '2024'. Set dataset.sheet" in refusal(model, path)
    assert "Did you mean Spring?" in refusal(model, path, "dataset.sheet=Sprign")
    data = prepare(model, path, "dataset.sheet=spring", f"dataset_val.path={path}", "dataset_val.sheet=2024")
    assert (answers(data), answers(data, "val")) == (["Spring<|im_end|>"], ["2024<|im_end|>"])
    other = clean_csv(tmp_path / "a.csv", [["a", "b"]])
    assert "no file is an Excel workbook" in refusal(model, other, "dataset.sheet=Spring")


def test_a_folder_reads_a_workbook_unless_it_was_converted(model, tmp_path):
    for name in ("may", "june"):
        workbook(tmp_path / f"{name}.xlsx", rows=[["question", "answer"], [name, name]])
    (tmp_path / "~$june.xlsx").write_bytes(b"Excel's lock")
    clean_csv(tmp_path / "may.csv", [["may", "converted"]])
    assert answers(prepare(model, tmp_path)) == ["june<|im_end|>", "converted<|im_end|>"]
    assert answers(prepare(model, tmp_path / "*.xlsx")) == ["june<|im_end|>", "may<|im_end|>"]


@pytest.mark.parametrize(
    ("pattern", "replacement", "named"),
    [
        ('<row r="2"', '<row r="2000000000"', "more than 1,048,576 rows"),
        ("</sheetData>", "", "cannot be read as a workbook"),
        ("</sheetData>", lambda _: " " * (65 << 20) + "</sheetData>", "more than 500 times its size"),
    ],
    ids=["rows", "broken", "compression"],
)
def test_a_damaged_or_endless_workbook_is_refused(model, tmp_path, pattern, replacement, named):
    path = workbook(tmp_path / "a.xlsx", rows=[["question", "answer"], ["a", "b"]])
    assert named in refusal(model, edited(path, pattern, replacement))
