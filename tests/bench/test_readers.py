import bz2
import gzip
import lzma
import random
import textwrap
import tracemalloc

import numpy as np
import pytest

from primitive_cache.bench import advice
from primitive_cache.bench.advice import wording
from primitive_cache.bench.streams import catalog, collector, readers
from primitive_cache.errors import InputError
from support import ROOT, shared
from support.logs import PREFIX, identity, log

LOG = log([8, 16, 8, 32, 16])
CSV = "key,nbytes,cost_seconds\na,1024,0.5\nb,20,0.25\na,1024,0.5\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="misleading.gz", limit=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return readers.read(tmp_path / name, limit)

    return read


def each_line(text, form):
    return "".join(form.format(line) for line in text.splitlines())


SAVED = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "no final newline": str.rstrip,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz of utf-16": lambda text: lzma.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
}
LOGGED = {
    "stray bytes": lambda text: b"caf\xe9\xff\n" + text.encode().replace(b"\n", b"\n\xc3"),
    "logger": lambda text: each_line(text, "[12:00:01] [info] {}\n"),
    "json logger": lambda text: each_line(text, '{{"log":"{}\\n","stream":"stdout"}}\n'),
    "colours": lambda text: each_line(text, "\x1b[32m{}\x1b[0m\n"),
    "progress bar": lambda text: each_line(text, "\r 50%|##| 1/2{}\nkey,loss\n"),
    "cut at the size": lambda text: text + f"{PREFIX}create:cache_miss,{identity(64)}",
    "decimal commas": lambda text: text.replace(".", ","),
    "decimal commas and timestamps": lambda text: text.replace("v1,", "1693.41,").replace(".", ","),
    "other records": lambda text: (
        f"{PREFIX}create:dispatch,{identity(1)},1\nonednn_verbose,v1,graph,exec,{identity(2)},1\n{text}"
    ),
    "3.3": lambda text: text.replace("v1,", "1693533460272.416992,"),
    "2.5": lambda text: text.replace("v1,primitive,", ""),
    "1.1": lambda text: text.replace(PREFIX, "dnnl_verbose,"),
}


@pytest.mark.parametrize("form", (SAVED | LOGGED).values(), ids=SAVED | LOGGED)
def test_logs_as_users_save_them(read, form):
    s = read(form(LOG))
    assert (s.ids.tolist(), s.missed.tolist()) == (
        [0, 1, 0, 2, 1],
        [True, True, False, True, False],
    )
    assert s.costs.tolist() == [0.00025] * 5 and s.kernels.tolist() == [0.005, 0.005, 0.0025]
    warnings = [warning for warning in s.warnings if "graph lines" not in warning]
    assert (s.names, warnings) == ([identity(size) for size in (8, 16, 32)], [])


def test_lines_that_were_cut_are_counted(read):
    s = read(LOG.replace("\n", f"\n{PREFIX}exec,cpu,reord", 3))
    assert s.ids.tolist() == [0, 1, 0, 2, 1] and s.warnings[0].startswith("3 of oneDNN's lines")


@pytest.mark.parametrize("width", [40, 80, 95, 96, 120, 132, 140, 143, 144, 145])
def test_lines_that_a_terminal_wrapped_are_joined(read, width):
    """The log spans blocks. At 95 and 96 the break falls by a space, which the terminal drops."""
    text = log([8, 16, 8, 32, 1024] * 200)
    rows = (x[at : at + width] for x in text.splitlines() for at in range(0, len(x), width))
    wrapped, whole = read("".join(row.rstrip() + "\n" for row in rows)), read(text)
    assert (wrapped.names, wrapped.warnings) == (whole.names, [])
    assert wrapped.ids.tolist() == whole.ids.tolist()
    assert wrapped.costs.tolist() == whole.costs.tolist()
    assert wrapped.kernels.tolist() == whole.kernels.tolist()


@pytest.mark.parametrize("width", [60, 100, 120])
def test_lines_that_a_mail_wrapped_and_quoted_are_joined(read, width):
    text = log([8, 16, 8, 32, 1024] * 20)
    rows = (row for line in text.splitlines() for row in textwrap.wrap(line, width))
    wrapped, whole = read("".join(f"> {row}\n" for row in rows)), read(text)
    assert (wrapped.names, wrapped.warnings) == (whole.names, [])
    assert wrapped.ids.tolist() == whole.ids.tolist()


def test_a_decimal_comma_in_an_option(read):
    key = "cpu,eltwise,jit:avx2,forward_inference,data_f32::blocked:ab:f0,,alg:eltwise_relu alpha:0.1 beta:0,2x8"
    s = read(f"dnnl_verbose,create:cache_miss,{key},1.5\n".replace(".", ","))
    assert (s.names, s.costs.tolist()) == ([key], [0.0015])


def test_a_recording_of_version_2_holds_two_caches():
    ours, theirs = readers.read_all(ROOT / "tests/releases/recording-version-2.jsonl")
    assert (ours.source, ours.missed.tolist()) == ("primitive-cache", [True, False])
    assert (theirs.framework, theirs.ids.tolist(), theirs.creations) == ("mxnet", [0, 0, 1, 0], 2)
    assert theirs.kernels.tolist() == [0.75, 0.5] and theirs.rss == [(4, 1000)]
    assert theirs.uncached and "status 139" in theirs.warnings[0]
    assert "2 processes" in theirs.warnings[1]


TYPED = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "tabs": lambda text: text.replace(",", "\t"),
    "letter case and spaces": lambda text: text.replace(
        "key,nbytes,cost_seconds", " Key ,NBYTES,Cost Seconds"
    ).replace(",", ", "),
    "title": lambda text: "Lookups, by key\nkey\n\n" + text,
    "totals": lambda text: text + "Total,2068,1.25\n",
    "fence": lambda text: f"```csv\n{text}```\n",
    "sep line": lambda text: "sep=;\n" + text.replace(",", ";"),
    "empty rows": lambda text: text.replace("\n", ",\n,,,\n"),
    "quotes": lambda text: each_line(text.replace(",", '","'), '"{}"\n'),
    "thousands": lambda text: text.replace("1024", '"1,024"').replace(",20,", ",2.0E+01,"),
    "repeated header": lambda text: text.replace("b,", "key,nbytes,cost_seconds\nb,"),
    "other order": lambda text: "".join(
        ",".join(line.split(",")[::-1]) + "\n" for line in text.splitlines()
    ),
    "a gap that the key fills": lambda text: text.replace("a,1024,0.5", "a", 1),
    "latin-1 keys": lambda text: (
        text.encode().replace(b"\na", b"\n\xe9").replace(b"\nb", b"\n\xe8")
    ),
}


@pytest.mark.parametrize("form", (SAVED | TYPED).values(), ids=SAVED | TYPED)
def test_tables_as_users_save_them(read, form):
    s = read(form(CSV))
    assert (s.ids.tolist(), s.nbytes.tolist(), s.costs.tolist()) == (
        [0, 1, 0],
        [1024, 20, 1024],
        [0.5, 0.25, 0.5],
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no lookups.*ONEDNN_VERBOSE"),
        ("key\n", "no lookups"),
        ("id,name\n1,a\n", "no column of sizes among id and name"),
        ("key,Key\na,b\n", "line 1 has two columns named key"),
        ("title\nkey,cost_seconds\na,0,5\n", "line 3: 3 cells"),
        ("key;nbytes\na;1\nb;1.024\n", r"line 3: nbytes '1\.024' is ambiguous"),
        ("key;cost_seconds\na;1,234\n", "line 2: cost_seconds '1,234' is ambiguous"),
        ("key,nbytes\na,-1\n", "line 2: nbytes must be"),
        ("key,nbytes\na,1.5\n", "line 2: nbytes must be a whole"),
        ("key,cost_seconds\na,nan\n", "line 2: cost_seconds must be"),
        ("key,nbytes\n,5\n", "line 2: the key is empty"),
        ('key\na\n"b\nc\n', "line 3: unexpected end"),
        (LOG.encode("utf-16-le"), "byte order mark"),
        ('# mine\n{"format": "primitive-cache-recording", "version": 1}', "header first"),
        (b"PK\x03\x04", "zip archive"),
        (gzip.compress(LOG.encode())[:20] + bytes(200), "damaged|cut short"),
    ],
)
def test_unusable_files_name_the_cause(read, content, message):
    with pytest.raises(InputError, match=f"misleading.gz: .*({message})"):
        read(content)


def test_the_oldest_dialects_and_exec_only_logs(read):
    s = read(
        "mkldnn_verbose,exec,reorder,jit:uni,undef,in:f32_nchw out:f32_nhwc,num:1,2x4x3x3,0.5\n"
        "mkldnn_verbose,exec,cpu,reorder,jit:uni,undef,src_f32::blocked:a:f0 dst_f32::blocked:a:f0,num:1,16,1e-3\n"
        "mkldnn_verbose,exec,cpu,reorder,jit:uni,undef,src_f32::blocked:a:f0 dst_f32::blocked:a:f0,num:1,16"
    )
    assert (s.kernels.tolist(), s.missed, s.source) == ([0.0005, 1e-6], None, "mkldnn")
    assert s.costs.all() and "only exec lines" in s.warnings[0] and "estimated" in s.warnings[0]


def test_a_vast_line_is_skipped_without_being_held(read):
    content = gzip.compress(LOG.encode() + b"x" * (100 << 20) + b"\n" + LOG.encode(), 1)
    read(LOG)  # Imports are not to be counted.
    tracemalloc.start()
    s = read(content)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(s), s.warnings) == (10, ["line 11 is longer than 1 MiB, and was skipped"])
    assert peak < 10 << 20


def test_limits(read, monkeypatch):
    sizes = np.random.default_rng(0).integers(1, 300, 2000).tolist()
    whole = read(log(sizes))
    assert read(log(sizes), limit=7).ids.tolist() == whole.ids[:7].tolist()
    monkeypatch.setattr(collector, "_MOST_NAMES", 10)
    hashed = read(log(sizes))
    assert (hashed.ids.tolist(), len(hashed.names)) == (whole.ids.tolist(), 10)
    np.testing.assert_allclose(hashed.kernels, whole.kernels)
    monkeypatch.setattr(collector, "MOST_LOOKUPS", 100)
    with pytest.raises(InputError, match="--limit"):
        read(log(sizes))


@pytest.mark.parametrize("seed", range(3))
def test_fuzz(read, seed):
    rng = random.Random(seed)
    real = "".join(f"{PREFIX}exec,{name},1\n" for name in catalog.load("vision-detect", 600).names)
    samples = [
        text.encode()
        for text in (LOG, CSV, real, (ROOT / "tests/releases/e5c9e04/network.jsonl").read_text())
    ]
    junk = [
        b"",
        b",",
        b'"',
        b"\n",
        b"\0",
        b"\xff",
        b"-",
        b"0",
        b"9" * 30,
        b"e999",
        b"[" * 3000,
        b"null",
        b"{}",
        b"x",
        b"[]",
    ]
    opened = 0
    for _ in range(200):
        data = bytearray(
            rng.choice([bytes, bytes, bytes, gzip.compress, lzma.compress])(rng.choice(samples))
        )
        for _ in range(rng.choice([1, 1, 2, 20])):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 1, 5])] = rng.choice(junk)
        try:
            s = read(bytes(data))
        except InputError:
            continue
        opened += bool(list(wording.paragraphs(advice.advise(s))))
    assert opened > 30


@pytest.mark.parametrize("name", catalog.REAL)
def test_bundled_streams_equal_their_logs(name):
    theirs, ours = readers.read(shared(f"streams/{name}.log.xz")), catalog.load(name)
    assert (ours.ids == theirs.ids).all() and ours.names == theirs.names
    np.testing.assert_allclose(ours.costs, theirs.costs, atol=1e-9)


def test_other_peoples_logs():
    for path in shared("outside/logs").glob("*.log"):
        lines = path.read_text().splitlines()
        expected = sum("create:cache" in line for line in lines) or sum(
            ",exec," in line for line in lines
        )
        if expected:
            assert len(readers.read(path)) == expected, path.name
        else:
            with pytest.raises(InputError, match="no lookups"):
                readers.read(path)
