import csv
import io

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedforget import FedforgetError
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
    ],
)
def test_every_usual_form_gives_the_same_ids(tmp_path, content):
    assert read(tmp_path, content) == IDS


def test_a_column_can_be_chosen(tmp_path):
    assert read(tmp_path, "id,MRN\n1,007\n2,p-17\n3,0420", "mrn") == IDS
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
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, content, message):
    with pytest.raises(FedforgetError, match=message):
        read(tmp_path, content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.from_regex(r"0[0-9a-z,;|-]{0,8}", fullmatch=True), min_size=1, unique=True),
    st.sampled_from(",;\t"),
)
def test_whatever_a_csv_writer_wrote_is_read_back(tmp_path, ids, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [("note", "id"), *(("x", name) for name in ids)]
    )
    assert read(tmp_path, text.getvalue()) == ids
