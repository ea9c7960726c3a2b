"""What a column's name says that it holds."""

from __future__ import annotations

import re
from collections.abc import Sequence

#: The largest size of each role. Anything above is taken for a damaged row.
LARGEST = {
    "batch": 1 << 16,
    "channels": 1 << 12,
    "depth": 1 << 12,
    "height": 1 << 15,
    "width": 1 << 15,
    "tokens": 1 << 20,
    "samples": 1 << 24,
    "context": 1 << 20,
    "generated": 1 << 16,
}
#: The role of times, ids and other numbers that are no sizes. An unknown column has the role "".
OTHER = "other"


def _set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_OTHER = _set(
    "time timestamp ts date datetime day hour minute year month at arrival start end created "
    "latency duration elapsed ttft tpot ms msec millis us ns s sec secs seconds per rate sr hz fps "
    "id ids uid uuid pid idx index no nr row line step iter iteration epoch unnamed "
    "status code port rank worker thread gpu device user label class score cost price "
    "bytes kb mb content memory rss bits queue speaker bbox box cached reasoning"
)
_LENGTH = _set("tokens token toks tok ntokens len length seqlen")
_CONTEXT = _set("context ctx prompt prefill input src source")
_GENERATED = _set(
    "generated generation gen completion candidates output out new response decode tgt target eval"
)
_WORDS = {
    "samples": _set("samples nsamples"),
    "width": _set("width"),
    "height": _set("height"),
    "depth": _set("depth"),
    "channels": _set("channels channel"),
    "tokens": _LENGTH | _set("seq sequence frames timesteps words"),
    "batch": _set("batch batchsize bs bsz"),
}
_LETTERS = {"n": "batch", "b": "batch", "c": "channels", "d": "depth", "h": "height", "w": "width"}


def words(name: str) -> list[str]:
    """Split `seq_len`, `SeqLen` and `Seq len` alike."""
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z]{2})(?=[A-Z])", " ", name).lower())


def _role(name: str) -> str:
    said = set(words(name.rpartition(".")[2] or name))
    if "details" in words(name) or said == {"request", "length"}:  # Parts of a count, and bytes.
        return OTHER
    if {"time", "steps"} <= said:
        return "tokens"
    if not said or (said & _OTHER and "samples" not in said) or "per" in said:
        return OTHER
    is_count = "eval" in said and "count" in said
    if (
        said & _LENGTH
        or is_count
        or said <= {"context", "prompt", "generated", "completion", "size"}
    ):
        for role, marks in (("context", _CONTEXT), ("generated", _GENERATED)):
            if said & marks:
                return role
        if said & {"audio", "wav", "waveform"} and not said & {"tokens"}:
            return "samples"
    return next((role for role, marks in _WORDS.items() if said & marks), "")


def of_columns(names: Sequence[str]) -> list[str]:
    """Single letters count only in the company of both `h` and `w`."""
    letters = [next((w for w in words(name)[-1:] if w in _LETTERS), "") for name in names]
    if not {"h", "w"} <= set(letters):
        letters = [""] * len(names)
    return [_LETTERS.get(letter) or _role(n) for letter, n in zip(letters, names, strict=True)]
