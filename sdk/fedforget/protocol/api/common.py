"""Names, pages and problems."""

from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

LARGEST_INTEGER = 2**31 - 1
TENSORS = "application/octet-stream"


def _usable_in_a_path(name: str) -> str:
    if "/" in name or name in {".", ".."} or not name.isprintable() or name != name.strip():
        raise ValueError(
            f'{name!r} cannot be a name: use no "/", no control characters, '
            "and no space at either end"
        )
    return name


def _one_line(text: str) -> str:
    if not text.isprintable() or text != text.strip():
        raise ValueError("use no control characters, and no space at either end")
    return text


def _says_something(text: str) -> str:
    if not any(map(str.isalnum, text)):
        raise ValueError("it holds no letter or digit")
    return text


Name = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_usable_in_a_path)]
Reference = Annotated[str, Field(min_length=1, max_length=128), AfterValidator(_one_line)]
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$")]
Id = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Text = Annotated[
    str,
    Field(min_length=1, max_length=4000, pattern=r"^[^\x00]*$"),
    AfterValidator(_says_something),
]


class In(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Out(BaseModel):
    model_config = ConfigDict(from_attributes=True)


class Page[Item](Out):
    items: list[Item]
    next_cursor: str | None = Field(description="Pass as `cursor` for more; null at the end.")


class Problem(Out):
    """RFC 9457 problem details."""

    type: str
    title: str
    status: int
    detail: str
