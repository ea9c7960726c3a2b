import gzip
import json

import pytest

from primitive_cache.bench.cli import main
from primitive_cache.bench.streams import catalog
from support.logs import as_json, command, log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench nowhere.log", "no such file"),
        ("bench . --simulate", "Is a directory"),
        ("bench --size -2", "auto"),
        ("bench --policy best", "choose from"),
        ("bench --max-bytes lots", "256MiB"),
        ("bench --limit 0", "from 1 up"),
        ("bench --policy belady", "needs --simulate"),
        ("bench --scheduler tcp://127.0.0.1:1", "needs --simulate"),
        ("bench --simulat", "unrecognized"),
        ("advise loop --price nan", "percentage"),
        ("advise loop --report no/such/folder.html", "folder"),
        ("advise keys.csv --report keys.csv", "overwrite"),
        ("bench keys.csv", "Use --simulate"),
        ("record -o run", "name a command"),
        ("record -o no/such/run -- true", "No such file"),
    ],
)
def test_bad_input_exits_2_and_says_why(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "keys.csv").write_text("key\na\n")
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main(arguments.split()))
    out, err = capsys.readouterr()
    assert out == "" and message in err


def test_standard_input_may_be_compressed():
    done = command(
        "bench",
        "-",
        "--simulate",
        "--size",
        "1",
        "--policy",
        "LRU",
        "--json",
        input=gzip.compress(log([1, 1, 2, 1]).encode()),
    )
    rows = [
        (r["policy"], r["size"], r["max_bytes"], r["misses"], r["mode"])
        for r in json.loads(done.stdout)
    ]
    assert rows == [
        (*row, "simulated")
        for row in (
            ("off", 0, None, 4),
            ("lru", 1, None, 3),
            ("belady", 1, None, 3),
            ("unbounded", -1, None, 2),
        )
    ]


def test_the_table_ends_with_the_winner(capsys):
    assert (
        main(
            [
                "bench",
                "--simulate",
                "loop",
                "--policy",
                "lru",
                "--policy",
                "evict-one",
                "--limit",
                "9000",
            ]
        )
        == 0
    )
    assert "At size 256, evict-one wins" in capsys.readouterr().out.splitlines()[-1]


def test_list(capsys):
    assert main(["bench", "--list"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(
        catalog.DESCRIPTIONS
    )


def test_info_shows_the_settings_and_touches_no_recording(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "run").write_text("precious")
    monkeypatch.setenv("PRIMITIVE_CACHE_RECORD", str(path))
    facts = as_json(capsys, "info")
    assert (facts["cache"]["size"], facts["cache"]["present_size"], path.read_text()) == (
        "auto",
        256,
        "precious",
    )
    assert facts["onednn"]["own_cache_capacity"] == 0 and facts["onednn"]["version"].startswith(
        "3."
    )
    monkeypatch.setenv("PRIMITIVE_CACHE_SIZE", "big")
    assert main(["info"]) == 2
    assert "PRIMITIVE_CACHE_SIZE='big'" in capsys.readouterr().err
