"""How an exclusion finds its records again, whatever has happened to their order.

A request names a record by the keyed hash of its id. That *name* is all there is until the record's
site has been asked. From then on the record is known by up to two *marks*:

- its name behind `ID`, unless the id is only a row number, which passes to another record when the
  rows move;
- its fingerprint: a keyed hash of its input values, behind `FINGERPRINT`.

A person's name is the keyed hash of their number, behind `SUBJECT`. It is a mark of all their
records, those to come too, and is bound to the marks of the records that they have now as well.
"""

import hmac
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from numpy.typing import NDArray

from fedforget.errors import FedforgetError
from fedforget.protocol.orders import Binding
from fedforget.protocol.scope import hash_record_id

ID, FINGERPRINT, SUBJECT = "id:", "fp:", "who:"
FIRST_ROWS = 64  # enough to tell a reordered or another file, and the same after rows are appended
_HASHED = re.compile(f"({ID}|{FINGERPRINT})[0-9a-f]{{32}}")

Bound = dict[str, list[str]]  # each record's marks, by its name


def fingerprints(key: str, batches: Iterable[NDArray[Any]]) -> Iterator[str]:
    """Of the values as the model gets them, so that the type they were saved in does not count."""
    secret = bytes.fromhex(key)
    for batch in batches:
        for row in batch.astype("<f4" if "float" in batch.dtype.name else "<i8", copy=False):
            yield FINGERPRINT + hmac.digest(secret, b"\0" + row.tobytes(), "sha256")[:16].hex()


def subject_mark(key: str, subject: str) -> str:
    return SUBJECT + hash_record_id(key, f"\1{subject}")


def is_well_formed(bound: Bound) -> bool:
    def fits(name: str, mark: str) -> bool:
        if name.startswith(SUBJECT):
            return mark == name or bool(_HASHED.fullmatch(mark))
        return mark == ID + name or bool(mark.startswith(FINGERPRINT) and _HASHED.fullmatch(mark))

    return all(marks and all(fits(name, m) for m in marks) for name, marks in bound.items())


def rests_on_values_alone(marks: Iterable[str]) -> bool:
    return all(mark.startswith(FINGERPRINT) for mark in marks)


class RecordIndex:
    """One data set's rows, by name and by mark. `read` gives its inputs in order, in batches."""

    def __init__(
        self,
        key: str,
        ids: Sequence[str],
        read: Callable[[], Iterable[NDArray[Any]]],
        *,
        subjects: Sequence[str] | None = None,
        were_row_numbers: bool = False,
    ) -> None:
        self._key, self._ids, self._read, self._subjects = key, ids, read, subjects or ()
        self.has_row_numbers = were_row_numbers or all(n == str(row) for row, n in enumerate(ids))

    @cached_property
    def first_rows(self) -> str | None:
        """One hash of them. None if they differ at each reading, as under random augmentation."""
        once, again = (
            "".join(islice(fingerprints(self._key, self._read()), FIRST_ROWS)) for _ in range(2)
        )
        return hash_record_id(self._key, once) if once == again else None

    @cached_property
    def fingerprints(self) -> list[str]:
        if self.first_rows is None and self.has_row_numbers:
            raise FedforgetError(
                "These records have only row numbers for ids, and their values change at each "
                "reading, so a forgotten one cannot be recognised. Give them ids of their own"
            )
        return list(fingerprints(self._key, self._read())) if self.first_rows else []

    @cached_property
    def subject_marks(self) -> list[str]:
        return [subject_mark(self._key, subject) for subject in self._subjects]

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {hash_record_id(self._key, name): row for row, name in enumerate(self._ids)}

    @cached_property
    def _by_fingerprint(self) -> dict[str, list[int]]:
        return _rows_by_value(self.fingerprints)

    @cached_property
    def _by_subject(self) -> dict[str, list[int]]:
        return _rows_by_value(self.subject_marks)

    def rows_of(self, mark: str) -> list[int]:
        if mark.startswith(SUBJECT):
            return self._by_subject.get(mark, [])
        if mark.startswith(FINGERPRINT):
            return self._by_fingerprint.get(mark, [])
        row = self._by_name.get(mark.removeprefix(ID))
        return [] if row is None or (mark.startswith(ID) and self.has_row_numbers) else [row]

    def rows(self, marks: Iterable[str]) -> list[int]:
        return [row for mark in marks for row in self.rows_of(mark)]

    def binding(self, names: Collection[str]) -> Binding:
        marks = self.bind(names)
        counts = {name: len(self.rows_of(name)) for name in marks}
        return Binding(marks, self.has_row_numbers, self.first_rows, counts, bool(self._subjects))

    def bind(self, names: Collection[str]) -> Bound:
        """The marks of those of these records and people that are here."""
        named = {name: rows for name in names if (rows := self.rows_of(name))}
        going = {row for rows in named.values() for row in rows}
        bound: Bound = {}
        for name, rows in named.items():
            is_a_person = name.startswith(SUBJECT)
            marks = bound[name] = [name] if is_a_person else []
            for row in rows:
                if not self.has_row_numbers:
                    marks.append(ID + hash_record_id(self._key, self._ids[row]))
                if (self.has_row_numbers and not is_a_person) or (
                    self.first_rows and going.issuperset(self.rows_of(self.fingerprints[row]))
                ):
                    marks.append(self.fingerprints[row])
        return bound


def _rows_by_value(values: Iterable[str]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, value in enumerate(values):
        rows.setdefault(value, []).append(row)
    return rows
