"""Signs that a cell does not hold the id that was meant.

Nothing is repaired: 12348.0 may have been 012348, and 12348 may be someone else.
"""

import re
from collections.abc import Iterator, Sequence

from fedforget.id_tables import DIGITS_KEPT, RETYPE, Cell

MONTH = "(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
REWRITTEN = {
    "a number with a decimal point added": re.compile(r"\d+[.,]0+"),
    # 12e45678 may be a hash. A spreadsheet writes a point or a sign.
    "a number in scientific notation": re.compile(r"\d+([.,]\d+[eE][+-]?|[eE]\+)\d+|\d[eE]-\d\d"),
    "a number with thousands separators": re.compile(
        r"[1-9]\d{0,2}([,.'\u2019\s])\d{3}(\1\d{3})*([.,]0+)?"
    ),
    "a date": re.compile(
        rf"\d\d?[-/ ]{MONTH}([-/ ]\d\d(\d\d)?)?|{MONTH}[-/ ]\d\d"
        r"|\d\d?(?P<mark>[/.])\d\d?(?P=mark)(19|20)\d\d( [\d:]+)?|\d{4}-\d\d-\d\d[ T]00:00:00"
    ),
    "an error or a missing value": re.compile(
        r"#+|#N/A|#[A-Z/0]+[!?]|<NA>|N/?A|n/a|nan|NaN|None|null|NULL|TRUE|FALSE"
    ),
}
ROUNDED = re.compile(rf"[1-9]\d{{{DIGITS_KEPT - 1}}}0+")
TOTAL = re.compile(r"(grand |sub)?totals?\b\D*|sum", re.IGNORECASE)
IF_RIGHT = 'If it is right, write it as ="{}" in a text or CSV file.'


def faults(cells: Sequence[Cell]) -> Iterator[tuple[Cell, str]]:
    """Those of a column's cells that cannot be trusted, each with the reason and the remedy."""
    padded = [cell.text for cell in cells if re.fullmatch(r"0\d+", cell.text)]
    shortest_padded = min(padded, key=len, default="")
    label = _label(cells)
    for cell in cells:
        if cell.fault:
            yield cell, cell.fault
        elif "\ufffd" in cell.text:
            yield cell, 'is not UTF-8. Save the file as "CSV UTF-8" or .xlsx.'
        elif cell.is_guarded:
            continue
        elif doubt := _doubt(cell, shortest_padded, is_label=cell is label):
            yield cell, f"{doubt} {IF_RIGHT.format(cell.text)}"


def _doubt(cell: Cell, padded: str, *, is_label: bool) -> str | None:
    for kind, pattern in REWRITTEN.items():
        if pattern.fullmatch(cell.text):
            return f"looks like {kind}, so a spreadsheet may have changed the id. {RETYPE}"
    if ROUNDED.fullmatch(cell.text) and not cell.keeps_digits:
        return f"has only zeros after digit {DIGITS_KEPT}, as if it was rounded. {RETYPE}"
    if re.fullmatch(r"[1-9]\d*", cell.text) and len(cell.text) < len(padded):
        return f'may have lost leading zeros, since "{padded}" has them. {RETYPE}'
    if re.search("[\uff10-\uff19]", cell.text):
        return "has full-width digits, which do not match ordinary ones. Type it again."
    if not cell.text.isprintable():
        return "holds a line break or an invisible character. Type it again."
    if is_label or TOTAL.fullmatch(cell.text):
        return "looks like a heading or a total. Remove it, or name a heading with --id-column."
    return None


def _label(cells: Sequence[Cell]) -> Cell | None:
    """The first or last cell, if it alone has no digit: a heading or a total, in any language."""
    words = [cell for cell in cells if not re.search(r"\d", cell.text)]
    is_alone = len(words) == 1 and len(cells) > 1
    return words[0] if is_alone and words[0] in (cells[0], cells[-1]) else None
