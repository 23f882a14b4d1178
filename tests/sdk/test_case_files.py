from datetime import date, datetime

import openpyxl
import pytest

from fedforget import FedforgetError
from fedforget.case_files import read_cases
from fedforget.protocol.intervals import in_words, seconds_in


@pytest.fixture
def read(tmp_path):
    def requests_in(text):
        (path := tmp_path / "cases.csv").write_text(text, "utf-8")
        return [case.request for case in read_cases(path)]

    return requests_in


def test_rows_with_one_reference_are_one_case(read):
    assert read(
        "Erasures, week 2\n\n"
        "Case no.;Name;Date received;Hospital;MRN;Record id;Legal ground;Urgent\n"
        "DSR/1;Zoë;04.01.2027;;00123;;Consent withdrawn;Yes\n"
        "DSR/2;Li;5 Jan 2027;oslo;;r-1;;no\n"
        "DSR/2;Li;5 Jan 2027;oslo;;r-2;;\n"
    ) == [
        {"client": None, "subjects": ["00123"], "reference": "DSR/1", "urgent": True}
        | {"ground": "consent-withdrawn", "received_on": date(2027, 1, 4)},
        {"client": "oslo", "ids": ["r-1", "r-2"], "reference": "DSR/2"}
        | {"received_on": date(2027, 1, 5)},
    ]
    assert len(read("subject,Remarks\np-1,by phone\np-2,\n")) == 2
    assert read("reference,client\nC-1,oslo\n") == [{"clients": ["oslo"], "reference": "C-1"}]


@pytest.mark.parametrize(("other", "day"), [("13/01/2027", (2, 1)), ("01/13/2027", (1, 2))])
def test_one_date_shows_the_order_of_the_rest(read, other, day):
    first, _ = read(f"subject,date\np-1,01/02/2027\np-2,{other}\n")
    assert first["received_on"] == date(2027, *day)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("subject,date\np-1,01/02/2027\n", "line 2, column 2.*days or months"),
        ("subject,date\np-1,13/01/2027\np-2,01/13/2027\n", "days or months"),
        ("subject,date\np-1,46391\n", "is not a date"),
        ("subject,date\np-1,\n", "line 2: the date is empty"),
        ("client,subject\noslo,p-1\noslo,\n", "line 3 gives client\\."),
        ("reference,record\nA,r-1\n", "gives record\\."),
        ("subject,clinic\np-1,oslo\n", '"clinic" is no known heading'),
        ("subject,patient\np-1,p-2\n", "means the same"),
        ("reference,subject\nA,12,348\n", "under no heading"),
        ("reference,subject\nA,1.2348E+4\n", "scientific notation"),
        ("subject,ground\np-1,whim\n", "is no ground"),
        ("subject,urgent\np-1,very\n", "neither"),
        ("A,p-1\n", "no headings"),
        ("reference,subject\n", "only headings"),
        ("reference,subject\nA,p-1\nreference,subject\n", "repeats the headings"),
    ],
)
def test_what_could_be_misread_is_refused(read, text, words):
    with pytest.raises(FedforgetError, match=words):
        read(text)


def test_a_workbook_gives_its_dates_and_no_hidden_row(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "cases.xlsx"
    for row in [
        ("Ref", "Received", "Patient"),
        (14, datetime.fromisoformat("2027-02-01 09:30"), "007"),
    ]:
        book.active.append(row)
    book.save(path)
    [case] = read_cases(path)
    assert (case.line, case.request["received_on"]) == (2, date(2027, 2, 1))
    assert (case.request["reference"], case.request["subjects"]) == ("14", ["007"])
    book.active.row_dimensions[2].hidden = True
    book.save(path)
    with pytest.raises(FedforgetError, match="hidden"):
        read_cases(path)


def test_an_interval_is_read_as_it_is_shown():
    assert [seconds_in(text) for text in ("7d", " 1 Week", "7 days")] == [604_800] * 3
    assert [in_words(seconds_in(text)) for text in ("90m", "24h", "1s")] == [
        "90 minutes",
        "1 day",
        "1 second",
    ]
    for text in ("7", "0d", "32d", "1 month", "5ms", "1.5d", ""):
        with pytest.raises(FedforgetError, match="interval"):
            seconds_in(text)
