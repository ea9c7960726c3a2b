"""Numbers and shapes, as people and spreadsheets write them in a table's cells."""

from __future__ import annotations

import re

Shape = tuple[int, ...]

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_GROUPED = re.compile(
    r"[1-9]\d{0,2}([.,' \u00a0\u202f\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?", re.ASCII
)
_SIZE = r"-?\d{1,30}(?:\.0+)?"
_CROSSED = re.compile(rf"{_SIZE}(?: ?[xX*\u00d7] ?{_SIZE})+", re.ASCII)
# Such as [1, 3], (8,), torch.Size([8, 128]), TensorShape([8, 128]), or NumPy's [  8 128].
_BRACKETED = re.compile(
    rf"(?:[\w.]*\()?[(\[] *({_SIZE}(?:(?:[,;] *| +){_SIZE})*),? *[)\]]\)?", re.ASCII
)


class AmbiguousError(ValueError):
    """A number can be read in two ways."""


def number(text: str, delimiter: str, is_whole: bool) -> float | None:
    """Read a decimal point or comma, and groups of thousands. Return None for any other text."""
    plain = text.replace("\u2212", "-")
    if not text.isdigit() and (grouped := _GROUPED.fullmatch(text)):
        mark = grouped[1]
        if mark not in ".," or len(text) - text.index(mark) > 4:
            plain = text.replace(mark, "")
        elif mark == "," and is_whole and delimiter == ",":
            plain = text.replace(",", "")
        elif mark == "," or is_whole:
            raise AmbiguousError(
                f"{text!r} is ambiguous: {mark!r} may mark decimals or thousands. "
                "Write numbers with a decimal point and no separator of thousands"
            )
    plain = plain.replace(",", ".")
    return float(plain) if _PLAIN.fullmatch(plain) else None


def integer(text: str, delimiter: str) -> int | None:
    if text.isdecimal() and len(text) < 30:
        return int(text)
    value = number(text, delimiter, is_whole=True)
    return int(value) if value is not None and value.is_integer() else None


def shape(text: str) -> Shape | None:
    if found := _BRACKETED.fullmatch(text):
        text = found[1]
    elif not _CROSSED.fullmatch(text) or text.startswith("0x"):
        return None
    return tuple(int(size.partition(".")[0]) for size in re.findall(_SIZE, text))
