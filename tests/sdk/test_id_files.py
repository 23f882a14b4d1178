import csv
import datetime
import io

import openpyxl
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from fedforget import FedforgetError, id_files
from fedforget.id_files import read_ids

IDS = ["007", "p-17", "0420"]


def read(tmp_path, content, column=None):
    path = tmp_path / "ids.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_ids(path, column)


@pytest.mark.parametrize(
    "content",
    [
        "007\np-17\n0420",
        "\n 007 \r\n\r\np-17\r\n0420\r\n007\r\n",
        "007\rp-17\r0420\r",
        "\ufeffID\n007\np-17\n0420\n",
        'name,Record ID\n"Li, A",007\nB,p-17\n,\nC,0420\n',
        "Erasures, March 2026\n\nname;patient_id;ward\nLi, A;007;1\nB;p-17;2\nC;0420;3\n",
        "sep=;\nid;note\n007;\np-17;\n0420;\n",
        "Erasures,,\nid,name,\n007,A,\np-17,B,\n0420,C,\n",
        "id\tname\n007\tÅsa\np-17\tB\n0420\tC\n".encode("utf-16"),
        'id\n"=""007"""\np-17\n\'0420\n',
        "007,\np-17,\n0420,\n",
        "name;id\nMüller;007\nB;p-17\nC;0420\n".encode("cp1252"),
        "\ufeff007\r\np-17\r\n0420\r\n".encode("utf-16-be"),
        "```csv\nid,name\n007,A\np-17,B\n0420,C\n```\n",
        "\u200e007\u00a0\n\ufeffp-17\n0420\u200b\n",
        "Patients,\nname,patient\nA,007\nB,p-17\nC,0420\n",
        "state,id\nID,007\nWA,p-17\nOR,0420\n",
        *(f"{h},note\n007,a\np-17,b\n0420,c" for h in ("Subject", "person", "MRN", "Patient No.")),
    ],
)
def test_every_usual_form_gives_the_same_ids(tmp_path, content):
    assert read(tmp_path, content) == IDS


def test_a_column_can_be_chosen(tmp_path):
    assert read(tmp_path, "id,MRN\n1,007\n2,p-17\n3,0420", "mrn") == IDS
    assert read(tmp_path, "id,#,\n1,007,\n2,p-17,\n3,0420,", "#") == IDS
    assert read(tmp_path, "a,007\nb,p-17\nc,0420", "2") == IDS


def test_a_workbook_gives_its_ids_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in (["To erase"], [], ["Name", "ID"], ["A", 7], ["B", "p-17"], ["C", "0420"]):
        book.active.append(row)
    book.active["B4"].number_format = "000"
    book.save(tmp_path / "ids.xlsx")
    assert read_ids(tmp_path / "ids.xlsx") == IDS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no ids"),
        ("id\n", "no ids"),
        ("007,A\n008,B", "several columns"),
        ("007, 008, 009", "one id on each line"),
        ("patient id,sample id\n1,2", "--id-column"),
        ("id,name\n007,A\n,B", "line 3"),
        ("007\nid\n008", "above the heading"),
        ("id,mrn\n1,2", '"id", "mrn"'),
        ("Visit,Patient\n1,2", '"Visit", "Patient"'),
        ("id,member_id\n1,2", '"id", "member_id"'),
        ("id\n12347\n12,348", "line 3 has 2 cells"),
        ("name,id,ward\nA,1,\nFlat 2,3,4,", "line 3 has 4 cells"),
        ('id,name\n1,"A\n2,B', "line 2: .* quotation marks"),
        ('id,note\n1,"a\nb"\n2.0,c', 'line 4, column 1: "2.0"'),
        ("id\n1\n\nid\n2", "lines 1 and 4"),
        ("id,amount\n1,5\n2,6\nSumme,11", '"Summe" looks like a heading or a total'),
        ("Nummer\n1\n2", '"Nummer" looks like a heading'),
        ("\uff11\uff17", "full-width digits"),
        ("00123\n456", '"456" may have lost leading zeros'),
        ("id\nå-1".encode("cp1252"), "line 2: .* not UTF-8"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, content, message):
    with pytest.raises(FedforgetError, match=message):
        read(tmp_path, content)


@seed(0)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.from_regex(r"0x[0-9a-z,;|-]{0,8}", fullmatch=True), min_size=1, unique=True),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path, ids, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [("note", "id"), *(("x", name) for name in ids)]
    )
    assert read(tmp_path, text.getvalue()) == ids


@seed(0)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.from_regex(r"[a-z]{0,2}[1-9][0-9]{0,5}", fullmatch=True), min_size=1, unique=True),
    st.sampled_from(["ascii", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_however_short_a_list_is_it_is_read_as_written(tmp_path, ids, encoding, newline):
    assert read(tmp_path, newline.join(ids).encode(encoding)) == ids


@seed(0)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.integers(1000, 10**14),
    st.sampled_from(["{:.1f}", "{:.2f}", "{:.4E}", "{:.0e}", "{:,}", "{:,.2f}"]),
    st.sampled_from([".,", ",.", ",\u00a0", ".'"]),
)
def test_a_number_that_a_spreadsheet_rewrote_is_never_taken(tmp_path, number, form, marks):
    shown = form.format(number).translate(str.maketrans(".,", marks))
    with pytest.raises(FedforgetError, match=r"line 3, column 2: .* may have changed the id"):
        read(tmp_path, f"name;id\nA;17\nB;{shown}\n")


@pytest.mark.parametrize(
    "shown", ["12348.0", "1.2348E+4", "1234567890123450000", "1-Mar", "3/1/2026", "#N/A", "nan"]
)
def test_an_id_that_looks_altered_is_taken_only_when_guarded(tmp_path, shown):
    with pytest.raises(FedforgetError, match="line 2") as refusal:
        read(tmp_path, f"17\n{shown}\n18")
    assert f'="{shown}"' in str(refusal.value)
    assert read(tmp_path, f'17\n="{shown}"\n18') == ["17", shown, "18"]


def test_ids_that_only_resemble_numbers_are_taken(tmp_path):
    ids = ["12e45678", "1.2.840.10008", "1234567890123456789", "943 476 5919", "MAR-01", "12.5"]
    assert read(tmp_path, "\n".join(ids)) == ids


def book_of(*ids):
    book = openpyxl.Workbook()
    for value in ("id", *ids):
        book.active.append([value])
    return book


def read_book(tmp_path, book):
    book.save(tmp_path / "ids.xlsx")
    return read_ids(tmp_path / "ids.xlsx")


def test_a_workbook_gives_what_it_stores_exactly(tmp_path):
    book = book_of(12348.0, 12349, 999999999999999, "1234567890123450000")
    book.active["A3"].number_format = "#,##0"
    assert read_book(tmp_path, book) == ["12348", "12349", "9" * 15, "1234567890123450000"]


@pytest.mark.parametrize(
    ("value", "number_format", "cause"),
    [
        (1234567890123456, "General", "only 15 digits"),
        (1.1, "General", "fraction"),
        (12000, "0.00E+00", "format"),  # what Excel makes of 12E3
        (12348, '"P-"000000', "format"),
        (datetime.date(2026, 3, 1), "d-mmm", "date"),
        ("12348.0", "@", "decimal point"),
        ("#REF!", "General", "error"),
        ("=B3", "General", "no saved result"),
    ],
)
def test_a_cell_that_may_be_altered_is_named(tmp_path, value, number_format, cause):
    book = book_of(17, value, 18)
    book.active["A3"].number_format = number_format
    with pytest.raises(FedforgetError, match=f"cell A3: .*{cause}"):
        read_book(tmp_path, book)


def test_a_row_that_was_filtered_out_is_not_erased(tmp_path):
    book = book_of(17, 18)
    book.active.row_dimensions[3].hidden = True
    with pytest.raises(FedforgetError, match=r"cell A3: .*filtered out"):
        read_book(tmp_path, book)


def test_a_sheet_of_notes_is_passed_over_unless_it_may_hold_an_id(tmp_path):
    book = book_of(17, 18)
    notes = book.create_sheet("Notes", 0)
    notes.append(["Exported on 2026-03-01"])
    assert read_book(tmp_path, book) == ["17", "18"]
    notes.append(["Do not erase 18"])
    with pytest.raises(FedforgetError, match='"Notes", "Sheet"'):
        read_book(tmp_path, book)


@pytest.mark.parametrize(
    ("content", "limit"),
    [
        (b"7\n" * 2_000_000, "300,000 lines"),
        ("7\r".encode("utf-16-le") * 300_001, "300,000 lines"),
        (b"7," * 5_000_001, "5,000,000 cells"),
    ],
    ids=["long", "utf-16", "wide"],
)
def test_too_large_a_file_is_refused_unread(tmp_path, monkeypatch, content, limit):
    monkeypatch.delattr(id_files, "read_rows")
    with pytest.raises(FedforgetError, match=f"more than {limit}.*250,000 ids"):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("last", "limit"), [("A300001", "300,000 rows"), ("XFD400", "5,000,000 cells")]
)
def test_too_large_a_workbook_is_refused_unread(tmp_path, monkeypatch, last, limit):
    workbook = openpyxl.Workbook()
    workbook.active["A1"], workbook.active[last] = "p-1", "p-2"
    workbook.save(tmp_path / "ids.xlsx")
    monkeypatch.delattr(id_files, "read_rows")
    with pytest.raises(FedforgetError, match=f"more than {limit}"):
        read_ids(tmp_path / "ids.xlsx")


@pytest.mark.parametrize(
    "content",
    [b"\x89PNG\x1b[2J" + b"\xff" * 50_000, "p-1\x1b" * 9000, f"id,{'x' * 9000}_id\n1,2"],
    ids=["binary", "invisible", "heading"],
)
def test_an_error_quotes_only_the_start_of_a_cell(tmp_path, content):
    with pytest.raises(FedforgetError, match="…") as refusal:
        read(tmp_path, content)
    assert len(str(refusal.value)) < len(str(tmp_path)) + 300
    assert str(refusal.value).isprintable()
