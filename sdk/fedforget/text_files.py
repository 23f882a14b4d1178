"""Text from a file that a person saved."""

import json
from pathlib import Path


def read_text(path: Path) -> str:
    """UTF-8, or the UTF-16 that Excel and PowerShell write, told apart as `json.loads` does.

    No code page is tried. Bytes that are not valid become U+FFFD, so that an accent in a column
    that nobody reads does no harm.
    """
    content = path.read_bytes()
    return content.decode(json.detect_encoding(content), errors="replace")
