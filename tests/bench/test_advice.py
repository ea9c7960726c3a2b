import html
import os
import re
import shutil
import subprocess

import pytest

from primitive_cache.bench.cli import main
from support import shared
from support.logs import as_json, log


def test_entries_must_earn_their_place(tmp_path, capsys):
    """A loop of 100 keys, 50 times: holding it saves 4,900 creations of 0.25 ms."""
    path = tmp_path / "log"
    for kernel_ms, price, capacity in ((62, 1, 100), (63, 1, 0), (63, 0.9, 100)):
        path.write_text(log([*range(1, 101)] * 50, kernel_ms))
        (advice,) = as_json(capsys, "advise", path, "--price", price)
        assert (advice["capacity"], advice["full_capacity"], advice["warnings"]) == (
            capacity,
            100,
            [],
        )
    assert advice["unavoidable_seconds"] == pytest.approx(0.025)
    assert (advice["variable"], advice["churns"]) == ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", False)


def test_without_kernel_times_the_advice_is_the_full_capacity(tmp_path, capsys):
    (path := tmp_path / "keys").write_text("key\n" + "a\nb\nc\n" * 5)
    (advice,) = as_json(capsys, "advise", path)
    assert advice["capacity"] == advice["full_capacity"] == 3
    assert "too short" in advice["warnings"][-1]


def test_the_real_streams(capsys):
    speech, vision = as_json(capsys, "advise", "speech", "vision-detect")
    assert 24 <= speech["capacity"] <= 64 and speech["full_capacity"] == 17_505
    assert ["length"] in [padding["dimensions"] for padding in speech["paddings"]]
    best = vision["paddings"][0]
    assert best["dimensions"] == ["height", "width"] and best["distinct"] < vision["distinct"] / 2
    assert 0 < best["extra_work"] < 0.5 and next(iter(vision["operators"])) == "convolution"
    assert main(["advise", "speech"]) == 0
    text = capsys.readouterr().out
    assert f"export ONEDNN_PRIMITIVE_CACHE_CAPACITY={speech['capacity']}\n" in text
    assert "export GLIBC_TUNABLES=" in text and "libtcmalloc" in text


def test_the_simulation_stands_beside_the_logs_own_count(capsys):
    (advice,) = as_json(capsys, "advise", shared("streams/text-embed-capacity-128.log.xz"))
    assert (
        advice["logged_misses"],
        advice["recorded"]["capacity"],
        advice["recorded"]["misses"],
    ) == (3940, 128, 3828)


HOSTILE = "<script>document.title='run'</script>\x1b[31m$x^$"


@pytest.fixture
def hostile_log(tmp_path):
    text = log([*range(1, 200)] * 2).replace("reorder", HOSTILE)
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
    show(f"--screenshot={tmp_path / 'shot.png'}")
    adaptive_orange = (
        abs(imread(tmp_path / "shot.png")[..., :3] - (0xD5 / 255, 0x5E / 255, 0)).max(-1) < 0.05
    )
    assert adaptive_orange.sum() > 100  # The plots were drawn.
