"""Writing results into the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    rows = [header, ["---"] * len(header), *lines]
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in rows)


def write_block(page: Path, name: str, text: str) -> None:
    """Replace what stands between the page's `<!-- name -->` and `<!-- end -->`."""
    block = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
    written, found = block.subn(lambda _: text, page.read_text(), count=1)
    if not found:
        raise SystemExit(f'{page} has no block named "{name}".')
    page.write_text(written)
