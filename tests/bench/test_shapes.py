"""Tables of input shapes: reading them, choosing columns, and the built-in networks."""

import json
import random
import re

import numpy as np
import pytest

from primitive_cache.bench.cli import main
from primitive_cache.bench.results import Setup
from primitive_cache.bench.shapes import expansion, rows
from primitive_cache.bench.shapes.rows import Choice
from primitive_cache.bench.simulation import simulator
from primitive_cache.bench.streams import catalog
from primitive_cache.bench.streams.log_line import LogLine
from primitive_cache.errors import InputError
from primitive_cache.policies import registry
from support import shared
from support.logs import as_json

PHOTOS = "width,height\n640,427\n352,230\n1280,720\n640,427\n"
SIZES = (427, 640), (230, 352), (720, 1280), (427, 640)
CONVERSION = 140  # ResNet-18's weights take so many lookups.


@pytest.fixture
def load(tmp_path):
    def load(content, columns="", model="", count=None):
        (path := tmp_path / "sizes").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return catalog.load(path, None, Choice(tuple(columns.split()), model, count))

    return load


def lookups(stream):
    return [stream.names[key] for key in stream.ids]


def inputs(stream):
    """Return the shape of the first primitive of each row."""
    starts = [CONVERSION * ("--model image" in stream.origin.note), *stream.origin.ends[:-1]]
    return [LogLine.parse(stream.names[stream.ids[at]]).shape for at in starts]


def each(form, header=""):
    return header + "".join(form.format(h=h, w=w, n=n) + "\n" for n, (h, w) in enumerate(SIZES))


SAVED = {
    "semicolons": PHOTOS.replace(",", ";"),
    "tabs": PHOTOS.replace(",", "\t"),
    "spaces": PHOTOS.replace(",", "  "),
    "commas and spaces": PHOTOS.replace(",", ", "),
    "capitals": PHOTOS.upper(),
    "utf-16": PHOTOS.replace("\n", "\r\n").encode("utf-16"),
    "title": "Photo sizes, by width and height\nRows,4\n\n" + PHOTOS,
    "excel's hint": "sep=;\n" + PHOTOS.replace(",", ";"),
    "empty rows": PHOTOS.replace("\n", "\n\n,\n"),
    "empty columns": PHOTOS.replace("\n", ",,\n"),
    "joined": PHOTOS.replace("1280", "width,height\n1280"),
    "floats": each("{w}.0,{h}.0", "width,height\n"),
    "three zeros": each("{w}.000,{h}.000", "width,height\n"),
    "decimal commas": each("{w},0;{h},00", "Width (px);Height (px)\n"),
    "thousands": each('"{w:,}",{h}', "width,height\n"),
    "savetxt": each("{w:.18e} {h:.18e}", "# width height\n"),
    "markdown": each("| {w} | {h} |", "```\n| width | height |\n|---|--:|\n") + "```",
    "pandas": each("{n},{h},{w}", ",imageHeight,imageWidth\n"),
    "letters": each("1,3,{h},{w}", "N,C,H,W\n"),
    "a log": each(
        '2026-03-01T10:00:0{n},170{n},{w},{h},200,1{n},"a, b\nc"',
        "timestamp,request_id,width,height,status,latency_ms,agent\n",
    ),
    "crossed": each("{n},1x3x{h}x{w}", "id,shape\n"),
    "list": each('"[1, 3, {h}, {w}]",0.{n}', "input,latency\n"),
    "no quotes": each("{n},torch.Size([1, 3, {h}, {w}]),5", "ts,input_shape,ms\n"),
    "channels last": each('"({h}, {w}, 3)"', "shape\n"),
    "no header": each("torch.Size([3, {h}, {w}])"),
    "json": each('{{"ts": {n}.5, "image": {{"width": {w}, "height": {h}.0}}, "ok": true}}'),
    "json as pasted": each('{{"shape": ["3", "{h}", "{w}"]}},', "```json\n# sizes\n") + "```",
    "json list": each('{{"id": {n}, "shape": [1, 3, {h}, {w}], "output_shape": [1, 9]}}'),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_tables_as_users_save_them(load, content):
    stream = load(content)
    assert inputs(stream) == [f"1x3x{h}x{w}" for h, w in SIZES] and not stream.warnings
    assert lookups(stream) == lookups(load(PHOTOS))


@pytest.mark.parametrize(
    ("content", "options", "model", "first"),
    [
        ("tokens\n9", {}, "text", "1x9x384"),
        ("Token counts\n\ntokens\n9", {}, "text", "1x9x384"),
        ("timestamp,batch,seq_len\n1700000000,8,128", {}, "text", "8x128x384"),
        ("SeqLen,BatchSize,retries\n128,8,0", {}, "text", "8x128x384"),
        ("shape\ntorch.Size([8, 128])", {}, "text", "8x128x384"),
        ("shape\n2x50x768\n4x70x768", {}, "text", "2x50x384"),
        ("n\n17", {}, "text", "1x17x384"),
        ("17\n19", {}, "text", "1x17x384"),
        ("batch,size\n4,17", {}, "text", "4x17x384"),
        ("batch,resolution\n4,480x640", {}, "image", "4x3x480x640"),
        ("samples_16khz,sample_rate\n16000,16000", {}, "speech", "iw16000"),
        ("shape\n2x1x48000", {}, "speech", "mb2_.*iw48000"),
        ("arrival_s,context_tokens,generated_tokens\n0.000,37,0", {}, "decoder", "1x37x256"),
        ("prompt_tokens,completion_tokens,total_tokens\n37,2,39", {}, "decoder", "1x37x256"),
        (
            '{"num_prompt_tokens":37,"num_generation_tokens":2,"max_tokens":9,"n":1}',
            {},
            "decoder",
            "1x37x256",
        ),
        ('{"usage":{"promptTokenCount":37,"candidatesTokenCount":2}}', {}, "decoder", "1x37x256"),
        ('{"prompt_eval_count":37,"eval_count":2}', {}, "decoder", "1x37x256"),
        (
            '{"prompt_tokens":37,"completion_tokens":2,"prompt_details":{"audio_tokens":0}}',
            {},
            "decoder",
            "1x37x256",
        ),
        ('{"id":"0","inputs":[{"name":"ids","shape":[2,65]}]}', {}, "text", "2x65x384"),
        ('{"event":"start","batch_size":32}' + '\n{"seq_len":5}' * 3, {}, "text", "1x5x384"),
        (
            "sample_rate,num_frames,num_channels,bits_per_sample\n16000,36833,2,16",
            {},
            "speech",
            "iw36833",
        ),
        ("batch,seq_len\n" + "".join(f"{n},7\n" for n in range(5, 200)), {}, "text", "1x7x384"),
        (
            "x_len,y_len\n37,2",
            {"columns": "x_len y_len", "model": "decoder"},
            "decoder",
            "1x37x256",
        ),
        ("a,b,c\n5,6,7", {"columns": "C a"}, "text", "7x5x384"),
        ("width,height,tokens\n5,6,7", {"model": "text"}, "text", "1x7x384"),
        ("size\n96", {"model": "image"}, "image", "1x3x96x96"),
        ("tokens\n9", {"model": "decoder"}, "decoder", "1x9x256"),
        ("key,tokens\nabc,9", {"columns": "tokens"}, "text", "1x9x384"),
    ],
)
def test_the_columns_choose_the_network(load, content, options, model, first):
    stream = load(content, **options)
    assert re.search(first, inputs(stream)[0])
    assert f"{'Used' if 'model' in options else 'Assumed'} --model {model}," in stream.origin.note


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a,b,c\n5,6,7", {}, "a, b and c. Choose with --columns"),
        ("5,6\n7,8", {}, "column 1 and column 2. Choose with --columns"),
        ("width,height,tokens\n5,6,7", {}, "width, height and tokens. Choose"),
        ("width,height,old_width\n5,6,7", {}, "old_width. Choose"),
        ("x,y\n1x2,3x4", {}, "x and y. Choose"),
        ("tokens\n9", {"columns": "length"}, "no column 'length' for --columns, but tokens"),
        (PHOTOS, {"model": "text"}, "text network takes batch, tokens"),
        ("file,duration_s,channels\na,1.5,1", {}, "the seconds times the sample rate"),
        ("status,request_length\n200,512", {}, "no column of sizes"),
        ("tokens\n", {}, "no rows"),
        ("tokens\n-1\n0\n5", {}, "2 of its 3 rows have no shape, as line 2"),
        ("id;samples\na;16000\nb;78.720", {}, r"line 3: '78\.720' is ambiguous"),
        ('[{"tokens": 5}]', {}, "JSON Lines"),
        ("shape\n1x1x1x1x1x1", {}, "6 axes"),
    ],
)
def test_what_is_unclear_is_refused_with_its_cause(load, content, options, message):
    with pytest.raises(InputError, match=message):
        load(content, **options)


@pytest.mark.parametrize(
    "row",
    [
        "640,",
        "640",
        "-640,480",
        "0,5",
        "640,n/a",
        "640.5,480",
        "1,2,3",
        "1e999,1",
        "9" * 5000 + ",1",
        "640,1000000000",
        "30000,30000",
    ],
    ids=lambda row: row[:15],
)
def test_a_row_without_a_size_is_counted_and_left_out(load, row):
    stream = load(PHOTOS.replace("\n", f"\n{row}\n", 2))
    (warning,) = stream.warnings
    assert warning.startswith("2 rows") and "line 2:" in warning
    assert lookups(stream) == lookups(load(PHOTOS))


def test_json_lines_that_lack_a_size_are_counted(load):
    stream = load('{"tokens": 5}\n{"event": "start"}\n{"tokens": 6}\n{"tokens": 7}\n{"tok')
    assert len(inputs(stream)) == 3 and stream.warnings[0].startswith("2 rows")


def test_damaged_tables_never_crash(load):
    rng, opened = random.Random(0), 0
    junk = b"", b",", b'"', b"\n", b"\0", b"\xff", b"-", b"9" * 30, b"e99", b"[", b"{}", b"x", b" "
    for _ in range(400):
        sample = rng.choice(list(SAVED.values()))
        data = bytearray(sample.encode() if isinstance(sample, str) else sample)
        for _ in range(rng.choice([1, 2, 9])):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 5])] = rng.choice(junk)
        try:
            opened += len(load(bytes(data))) > 0
        except InputError:
            continue
    assert opened > 200


def test_a_long_table_is_cut_and_says_where(load, monkeypatch):
    monkeypatch.setattr(expansion, "USUAL_LOOKUPS", 1000)
    monkeypatch.setattr(rows, "USUAL_ROWS", 50)
    table = "tokens\n" + "7\n" * 60
    parts = [load(table, count=count) for count in (None, 20, -1)]
    assert [s.origin.part(len(s)) for s in parts] == [
        "the first 9 of over 50 rows",
        "the first 20 of over 50 rows",
        "all 60 rows",
    ]


def test_a_guess_and_unused_shapes_get_a_warning(load, monkeypatch):
    assert "only because no other column" in load("voice\n7\n").warnings[0]
    monkeypatch.setattr(expansion, "USUAL_LOOKUPS", 1000)
    assert not load("tokens\n" + "7\n" * 60).warnings
    assert "2 further shapes" in load("tokens\n" + "7\n" * 60 + "8\n9\n").warnings[0]


def test_the_image_network_misses_as_pytorchs_resnet_does(load):
    sizes = np.loadtxt(shared("outside/requests/images-coco.csv"), int, delimiter=",", skiprows=1)
    ours = load("width,height\n" + "".join(f"{w},{h}\n" for w, h in sizes[:1000] // 2))
    real = catalog.load("vision-detect")
    for size in (64, 256):
        misses = [
            {name: simulator.run(s, Setup(name, size)).misses for name in registry.BUILT_IN}
            for s in (ours, real)
        ]
        ratios = [{name: n / each["lru"] for name, n in each.items()} for each in misses]
        assert ratios[0] == pytest.approx(ratios[1], rel=0.1)


@pytest.mark.parametrize(
    ("content", "name", "start"),
    [
        ("width,height\n320,213", "vision-detect", 0),
        ("batch,tokens\n25,15", "text-embed", 72),
        ("samples\n78720", "speech", 26),
    ],
)
def test_a_request_makes_the_primitives_that_pytorch_logged_for_it(load, content, name, start):
    ours = lookups(load(content))
    logged = lookups(catalog.load(name, start + len(ours)))[start:]
    kinds = [[(p.kind, p.shape) for p in map(LogLine.parse, names)] for names in (ours, logged)]
    assert kinds[0] == kinds[1]


@pytest.mark.parametrize(
    "content",
    [
        "width,height\n64,48\n1,1\n64,48",
        "batch,seq_len\n2,9\n1,1\n2,9",
        "samples\n4000\n1\n4000",
        "context_tokens,generated_tokens\n5,3\n1,0\n5,4",
    ],
    ids=lambda content: content.split("\n")[0],
)
def test_each_network_runs_live_and_ends_with_the_answer(tmp_path, capsys, content):
    (path := tmp_path / "sizes.csv").write_text(content)
    assert main(["bench", str(path)]) == 0
    out, err = capsys.readouterr()
    assert "all 3 rows" in out and "live on the CPU" in out and "At size 32" in out and not err
    ending = r"size of (\d+) is enough.*too short.*\nexport \w+POLICY=[a-z-]+\nexport \w+SIZE=\1\n$"
    assert re.search(ending, out)


def test_the_size_that_is_enough_loses_nothing_on_a_loop(tmp_path, capsys):
    (path := tmp_path / "sizes.csv").write_text(
        "tokens\n" + "".join(f"{n}\n" for n in [*range(5, 25)] * 20)
    )
    assert main(["bench", "--simulate", str(path)]) == 0
    policy, size = re.findall(r"export \w+=(.*)", capsys.readouterr().out)
    row = simulator.simulate(path, policy=policy, size=int(size))
    assert row["misses"] == row["distinct"] == 120 <= int(size) <= 160


def test_huge_inputs_are_created_but_not_run(tmp_path, capsys):
    (path := tmp_path / "sizes.csv").write_text("batch,tokens\n512,512\n")
    assert main(["bench", str(path), "--policy", "lru", "--json"]) == 0
    out, err = capsys.readouterr()
    assert "were not run" in err and "Took batch and tokens" in err
    assert all(r["peak_rss_bytes"] < 500 << 20 and r["creation_seconds"] for r in json.loads(out))


def test_all_policies_replay_as_much_as_the_first_had_time_for(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("primitive_cache.bench.cli.bench._TABLE_SECONDS", 0)
    (path := tmp_path / "sizes.csv").write_text("tokens\n5\n6\n")
    assert {row["lookups"] for row in as_json(capsys, "bench", path)} == {1}


def test_advice_on_a_table_is_for_pytorch_unless_another_is_named(tmp_path, capsys):
    (path := tmp_path / "sizes.csv").write_text("tokens\n" + "5\n6\n7\n" * 20)
    assert "LRU_CACHE_CAPACITY" in as_json(capsys, "advise", path)[0]["exports"]
    (advice,) = as_json(capsys, "advise", path, "--framework", "onednn")
    assert list(advice["exports"]) == ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"]
