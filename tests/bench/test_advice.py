import html
import os
import random
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import primitive_cache as pc
from primitive_cache.bench.advice import advisor
from primitive_cache.bench.cli import main
from primitive_cache.bench.streams import catalog
from primitive_cache.bench.streams.naming import readable
from primitive_cache.recordings.writer import Writer
from support import ROOT, shared
from support.logs import PREFIX, as_json, identity, log


def advise(capsys, path, *options):
    """Return the JSON and the text."""
    advice = as_json(capsys, "advise", path, *options)[0]
    assert main(["advise", *map(str, (path, *options))]) == 0
    return advice, capsys.readouterr().out


def test_entries_must_earn_their_place_and_a_cliff_gets_headroom(tmp_path, capsys):
    """A loop of 100 keys, 50 times: holding it saves 4,900 misses of 1.8 times 0.25 ms."""
    path = tmp_path / "log"
    for kernel_ms, price, capacity in ((112, 1, 126), (113, 1, 0), (113, 0.9, 126)):
        path.write_text(log([*range(1, 101)] * 50, kernel_ms))
        advice, text = advise(capsys, path, "--price", price)
        assert (advice["capacity"], advice["full_capacity"]) == (capacity, 100)
    assert advice["unavoidable_seconds"] == pytest.approx(0.025) and not advice["warnings"]
    assert advice["exports"] == {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "126"}
    assert "Memory should stay flat" in text and "allocator" not in text


@pytest.mark.parametrize(
    ("start", "is_kept"), [(2000, True), (800, True), (400, False), (0, False)]
)
def test_each_halving_of_the_peak_is_worth_as_much_time(tmp_path, start, is_kept):
    """Keeping 1,000 entries saves 30% of the time, which is the price of two halvings."""
    (path := tmp_path / "log").write_text(log([*range(1, 1001), *range(1, 301)], 0.001))
    stream = replace(catalog.load(path), rss=[(100, start << 20), (1300, 2400 << 20)])
    assert advisor.advise(stream).capacity == (1251 if is_kept else 0)


def test_the_last_few_entries_are_not_given_up_for_memory(tmp_path):
    """Ten hits on the last key save 1% of the time."""
    (path := tmp_path / "log").write_text(log([*range(1, 1001), *[1000] * 10], 0.001))
    stream = replace(catalog.load(path), rss=[(100, 200 << 20), (1010, 2400 << 20)])
    assert advisor.advise(stream).capacity == 1


def test_a_short_stream_gets_no_setting(tmp_path, capsys):
    (path := tmp_path / "keys").write_text("key\n" + "a\nb\nc\n" * 5)
    advice, text = advise(capsys, path)
    assert (advice["verdict"], advice["exports"], advice["full_capacity"]) == ("too-short", {}, 3)
    assert "too short" in advice["warnings"][-1] and "too short" in text and "export" not in text


def test_a_build_without_a_cache_gets_no_setting(tmp_path, capsys):
    text = re.sub("create:cache_\\w+", "create", log([*range(1, 21)] * 100))
    (path := tmp_path / "log").write_text(text.replace(PREFIX, "dnnl_verbose,"))
    advice, text = advise(capsys, path)
    assert (advice["verdict"], advice["variable"], advice["exports"]) == ("no-cache", "", {})
    assert "DNNL_ENABLE_PRIMITIVE_CACHE" in text and "export" not in text


def test_pytorch_gets_both_variables_and_never_a_zero_for_its_own(tmp_path, capsys):
    (path := tmp_path / "log").write_text(log(range(1, 2000)))
    _, text = advise(capsys, path, "--framework", "pytorch")
    assert "export ONEDNN_PRIMITIVE_CACHE_CAPACITY=0\n    export LRU_CACHE_CAPACITY=1\n" in text


@pytest.mark.parametrize(
    ("framework", "lookups", "verdict", "exports"),
    [
        ((), 5000, "name-the-framework", {}),
        (("--framework", "tensorflow"), 5000, "no-setting", {}),
        (("--framework", "onednn"), 100, "too-short", {}),
        (
            ("--framework", "mxnet"),
            5000,
            "set",
            {"MXNET_MKLDNN_CACHE_NUM": "126", "DNNL_PRIMITIVE_CACHE_CAPACITY": "126"},
        ),
    ],
)
def test_behind_a_cache_the_exec_lines_are_the_lookups(
    tmp_path, capsys, framework, lookups, verdict, exports
):
    text = re.sub(".*cache_hit.*\n", "", log([*range(1, 101)] * 50))
    (path := tmp_path / "log").write_text(text.replace(PREFIX, "dnnl_verbose,"))
    advice, text = advise(capsys, path, *framework)
    assert (advice["lookups"], advice["verdict"], advice["exports"]) == (lookups, verdict, exports)
    assert advice["logged_misses"] == 100 and ("export" in text) == bool(exports)


def test_the_real_logs_of_tensorflow_and_openvino(capsys):
    for name, cure in (
        ("tensorflow-conv1d", "export TF_ENABLE_ONEDNN_OPTS=0"),
        ("openvino-resnet", '{"CPU_RUNTIME_CACHE_CAPACITY": "'),
    ):
        path = shared(f"streams/{name}.log.xz")
        assert advise(capsys, path)[0]["verdict"] == "name-the-framework"
        _, text = advise(capsys, path, "--framework", name.partition("-")[0])
        assert cure in text and "PRIMITIVE_CACHE_CAPACITY" not in text


def test_nested_primitives_take_places(tmp_path, capsys):
    text = log([*range(1, 21)] * 100).replace("reorder", "deconvolution")
    (path := tmp_path / "log").write_text(text)
    advice, _ = advise(capsys, path)
    assert advice["capacity"] > advice["full_capacity"] == 40 and advice["advised"]["misses"] == 20


def test_a_capacity_is_claimed_only_if_the_counts_agree(tmp_path, capsys):
    """Two processes that share a pipe each miss the same keys."""
    header, one = "onednn_verbose,v1,info,oneDNN v3.12.0\n", log([*range(1, 101)] * 10)
    (path := tmp_path / "log").write_text(2 * (header + one))
    advice, text = advise(capsys, path)
    assert not advice["counts_agree"] and "does not explain" in text
    assert "2 processes are mixed" in advice["warnings"][0]


@pytest.mark.parametrize("growth", [0, 600])
def test_memory_that_grew_leads_and_makes_the_cache_smaller(tmp_path, capsys, growth):
    draw, seen = random.Random(0).randrange, set()
    writer = Writer(path := tmp_path / "run", "onednn")
    for at in range(8000):
        size = draw(1000)
        writer.lookup(identity(size), None if size in seen else 1e-4)
        writer.kernel(identity(size), 2e-3)
        seen.add(size)
        if at % 10 == 0:
            writer.flush((400 + growth * (at > 4000)) << 20)
    writer.close()
    advice, text = advise(capsys, path)
    opening = "Memory grew by 600 MiB, to 1,000 MiB" if growth else "Memory stayed flat"
    assert text.split("\n\n")[1].startswith(opening) and ("allocator" in text) == bool(growth)
    assert advice["capacity"] < 50 if growth else advice["capacity"] > 500


@pytest.mark.parametrize("framework", ["pytorch", "openvino"])
def test_flat_memory_is_never_traded_for_time(tmp_path, capsys, framework):
    writer = Writer(path := tmp_path / "run", "onednn")
    for at in range(3000 if framework == "pytorch" else 300):
        writer.lookup(identity(at % 300), 1e-4 if at < 300 else None)
        if framework == "pytorch":
            writer.kernel(identity(at % 300), 1.0)
        writer.flush(400 << 20)
    writer.close()
    advice, text = advise(capsys, path, "--framework", framework)
    assert advice["capacity"] >= 300 and "needs no change" in text and "compile_model" not in text


def test_a_log_that_lacks_many_lookups_gets_no_setting(tmp_path, capsys):
    text = log([*range(1, 101)] * 50)
    for damaged, options in (
        (re.sub(",,\\d*[0-3],.*", "", text), ()),
        (re.sub(".*exec.*\n", "", text), ("--framework", "mxnet")),
    ):
        (path := tmp_path / "log").write_text(damaged)
        advice, shown = advise(capsys, path, *options)
        assert advice["verdict"] == "incomplete" and advice["warnings"] and "export" not in shown


def test_a_report_never_replaces_a_recording(tmp_path, capsys):
    shutil.copy(ROOT / "tests/releases/recording-version-2.jsonl", path := tmp_path / "a")
    assert main(["advise", "--report", str(path), "loop"]) == 2
    assert "overwrite a recording" in capsys.readouterr().err
    assert "from mxnet, not pytorch" in str(as_json(capsys, "advise", path, "--framework=pytorch"))


def test_the_real_streams(capsys):
    (speech, text), (vision, _) = advise(capsys, "speech"), advise(capsys, "vision-detect")
    assert 24 <= speech["capacity"] <= 64 and speech["full_capacity"] > 17_000
    assert ["length"] in [padding["dimensions"] for padding in speech["paddings"]]
    best = vision["paddings"][0]
    assert best["dimensions"] == ["height", "width"] and best["distinct"] < vision["distinct"] / 2
    assert 0 < best["extra_work"] < 0.5 and next(iter(vision["operators"])) == "convolution"
    assert f"export ONEDNN_PRIMITIVE_CACHE_CAPACITY={speech['capacity']}\n" in text
    assert "export GLIBC_TUNABLES=" in text and "libtcmalloc" in text


def test_the_simulation_gives_the_logs_own_count(capsys):
    (advice,) = as_json(capsys, "advise", shared("streams/text-embed-capacity-128.log.xz"))
    assert advice["logged_misses"] == advice["recorded"]["misses"] == 3940
    assert advice["recorded"]["capacity"] == 128 and advice["counts_agree"]


@pytest.mark.parametrize(
    ("kind", "rest", "name"),
    [
        (
            "convolution",
            ",mb1_ic64oc128_ih56oh56kh3sh1dh0ph1_iw56ow56kw3sw1dw0pw1",
            "conv 3x3, 64 to 128, 56x56",
        ),
        (
            "deconvolution",
            ",mb2_ic8oc4_ih1oh1kh1sh1dh0ph0_iw9ow18kw2sw2dw0pw0",
            "transposed conv 2, 8 to 4, 9, stride 2, batch 2",
        ),
        ("inner_product", ",mb37ic384oc1536", "linear, 384 to 1536, 37 rows"),
        ("eltwise", "alg:eltwise_gelu_erf alpha:0 beta:0,1x8x9", "gelu_erf, 1x8x9"),
        ("convolution", ",nonsense", "cpu,convolution,jit,forward_inference,,,,nonsense"),
    ],
)
def test_primitives_have_readable_names(kind, rest, name):
    assert readable(f"cpu,{kind},jit,forward_inference,,,{rest}") == name


HOSTILE = "<script>document.title='run'</script>\x1b[31m$x^$"


@pytest.fixture
def hostile_log(tmp_path):
    text = log([*range(1, 200)] * 6).replace("reorder", HOSTILE)
    (path := tmp_path / HOSTILE.replace("/", "")).write_text(text)
    return path


@pytest.mark.parametrize("command", [["advise"], ["bench", "--simulate"]])
def test_users_text_stays_text(hostile_log, tmp_path, capsys, command):
    assert (
        main([*command, str(hostile_log), "--report", str(page := tmp_path / "report.html")]) == 0
    )
    shown = "".join(capsys.readouterr())
    assert "\x1b" not in shown + page.read_text() and r"\x1b[31m" in shown
    assert "<script" not in page.read_text() and "<script>" in html.unescape(page.read_text())
    assert not re.search(r"(src|href)=\"(?!data:)", page.read_text())


def test_the_report_in_a_browser(hostile_log, tmp_path):
    from matplotlib.image import imread

    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    assert (
        main(["advise", str(hostile_log), "--report", str(page := tmp_path / "report.html")]) == 0
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync --window-size=1000,2400"
    options = [
        *flags.split(),
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]

    def show(option):
        return subprocess.run(
            [browser, *options, option, page.as_uri()], capture_output=True, text=True, timeout=120
        ).stdout

    dom = show("--dump-dom")
    assert "<title>primitive-cache report</title>" in dom and dom.count("<img") == 3
    assert dom.index("export ONEDNN_PRIMITIVE_CACHE_CAPACITY") < dom.index("<img")
    assert dom.index("as advised") < dom.index("<img")
    show(f"--screenshot={tmp_path / 'shot.png'}")
    adaptive_orange = (
        abs(imread(tmp_path / "shot.png")[..., :3] - (0xD5 / 255, 0x5E / 255, 0)).max(-1) < 0.05
    )
    assert adaptive_orange.sum() > 100  # The plots were drawn.


def recorded(path, **options):
    """Record 2,000 lookups of 150 keys, and return the cache's own counts."""
    cache, draw = pc.PrimitiveCache(**options), random.Random(0).randrange
    with pc.record(path):
        for _ in range(2000):
            cache.get_or_create(draw(150), int, cost_seconds=1e-3, nbytes=1 << 20)
    return cache.stats()


@pytest.mark.parametrize(
    "options",
    [
        {"size": 32},
        {"size": 32, "policy": "clear-all"},
        {"size": 0, "policy": "lru"},
        {"size": 500, "max_bytes": 20 << 20},
    ],
    ids=str,
)
def test_our_own_cache_is_judged_as_it_ran_and_the_advice_holds(tmp_path, capsys, options):
    before = recorded(path := tmp_path / "run", **options)
    advice, text = advise(capsys, path)
    assert advice["ran_with"] == {"policy": "adaptive", "max_bytes": None} | options
    assert advice["recorded"]["misses"] == before.misses and "the setting saves" in text
    given = {
        name.removeprefix("PRIMITIVE_CACHE_").lower(): v for name, v in advice["exports"].items()
    }
    given.pop("enabled", None)
    after = recorded(path, **options | given | {"size": int(given["size"])})
    assert after.misses == advice["advised"]["misses"] < before.misses / 5


def test_a_recording_without_its_size_is_judged_by_its_misses(tmp_path, capsys):
    before = recorded(path := tmp_path / "run", size=32, policy="clear-all")
    path.write_text(re.sub(r',"caches":\[\[.*?\]\]', "", path.read_text()))
    advice, text = advise(capsys, path)
    assert (advice["ran_with"], advice["recorded"]["misses"]) == (None, before.misses)
    assert "the setting saves" in text


def test_a_recording_cannot_name_a_policy_to_import(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "planted.py").write_text("open('imported', 'w')")
    recorded(path := tmp_path / "run", size=32)
    path.write_text(path.read_text().replace("adaptive", "planted:Policy"))
    assert "planted:Policy" in advise(capsys, path)[1] and not (tmp_path / "imported").exists()


def test_too_short_says_how_much_more_is_enough(tmp_path, capsys):
    draw = random.Random(0).randrange
    keys = [f"{draw(1500)}\n" for _ in range(20_000)]
    (path := tmp_path / "keys").write_text("key\n" + "".join(keys))
    for length in (100, 2000):
        advice, text = advise(capsys, path, "--limit", length)
        assert advice["verdict"] == "too-short" and "times as many requests" in text
    needed = advice["lookups_needed"]
    assert needed < 6000 and advise(capsys, path, "--limit", needed)[0]["verdict"] == "set"


def test_a_plot_and_the_tables_show_the_same_seconds(tmp_path, capsys):
    draw = random.Random(0).randrange
    text = log([draw(300) for _ in range(3000)], 2).replace("reorder", "deconvolution")
    (path := tmp_path / "log").write_text(text)
    advice, _ = advise(capsys, path, "--report", page := tmp_path / "page.html")
    rows = [
        re.findall("<t[dh]>(.*?)</", row) for row in html.unescape(page.read_text()).split("<tr>")
    ]
    cells = {row[0]: row[1:] for row in rows if row}
    plotted = dict(zip(cells["entries"], cells["oneDNN's LRU"], strict=True))
    assert plotted[f"{advice['capacity']:,}"] == cells["creation"][1]


GEMM = "onednn_verbose,exec,cpu,gemm_api,,undef,src_f32::blocked:ab:f0,,,8x32:32x32,0.02\n"
GRAPH = "onednn_verbose,v1,graph,compile:cache_miss,cpu,100007,sdp,qk;pv,,in0_f32:0:1x8,fpm:strict,k,dnnl_backend,5.0\n"


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (GEMM, "gemm_api"),
        (GEMM.replace(",,,", ",,"), "gemm_api"),
        (GEMM.replace(",exec", ",v1,primitive,exec"), "gemm_api"),
        (GRAPH, "graph"),
    ],
)
def test_other_lines_are_no_lookups(tmp_path, capsys, line, name):
    (path := tmp_path / "log").write_text(plain := log([*range(1, 21)] * 60))
    expected, _ = advise(capsys, path)
    path.write_text(plain.replace("\n", "\n" + line * 2))
    advice, _ = advise(capsys, path)
    assert advice | {"warnings": []} == expected and len(advice["warnings"]) == (name == "graph")
    path.write_text(line * 9)
    assert main(["advise", str(path)]) == 2 and f"9 {name} lines" in capsys.readouterr().err


def test_paddle_gets_a_variable_and_a_call(tmp_path, capsys):
    text = re.sub(".*cache_hit.*[02468],0.002\n", "", log([*range(1, 101)] * 50))
    (path := tmp_path / "log").write_text(text)
    advice, text = advise(capsys, path, "--framework", "paddle")
    assert (advice["lookups"], advice["logged_misses"]) == (5000, 100)
    assert advice["exports"] == {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "126"}
    assert "config.set_mkldnn_cache_capacity(16)" in text
