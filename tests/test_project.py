"""The package's shape: imports, the wheel and the docs."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

import primitive_cache as pc
from support import ROOT, python

# Each part may import those in later rows, and no others.
LAYERS = [
    ["__main__", "__init__"],
    ["bench"],
    ["torch"],
    ["startup"],
    ["observe"],
    ["recordings"],
    ["graph"],
    ["ops"],
    ["dispatch"],
    ["backends", "caching"],
    ["ir", "envconfig"],
    ["policies", "accounting", "limits"],
    ["forking", "errors"],
]
RANKS = {part: rank for rank, row in enumerate(LAYERS) for part in row}
SOURCES = [
    path
    for folder in ("primitive_cache", "bench", "policies", "envconfig")
    for path in (ROOT / folder).rglob("*.py")
    if path.resolve() == path
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_one_way():
    for path in SOURCES:
        module = path.relative_to(ROOT).with_suffix("").as_posix().removeprefix("primitive_cache/")
        part = module.split("/")[0]
        assert part in RANKS, f"give {part} its place in LAYERS"
        for name in imports(path):
            package, *inside = name.split(".")
            assert package not in ("bench", "policies", "envconfig"), f"{path} imports {name} bare"
            if package == "primitive_cache" and inside and inside[0] not in (part, *pc.__all__):
                assert RANKS[inside[0]] > RANKS[part], f"{path} imports {name}"


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    parts = parts if parts[0] == "primitive_cache" else ("primitive_cache", *parts)
    return ".".join(parts).removesuffix(".__init__")


def test_no_modules_import_each_other():
    paths = {name_of(path): path for path in SOURCES}
    needs = {
        module: {name if name in paths else name.rpartition(".")[0] for name in imports(path)}
        for module, path in paths.items()
    }
    assert len(list(graphlib.TopologicalSorter(needs).static_order())) >= len(paths) > 200


SAVED_FIELDS = {
    "_scriptable",
    "_layers",
    "_has_warned",
    "_fusions",
    "_fallbacks",
}  # Our own, of old.
ADAPTER = [path for path in SOURCES if ROOT / "primitive_cache/torch" in path.parents]


def private_names(path):
    """Yield each attribute or string with a part that starts with one underscore."""
    tree = ast.parse(path.read_text())
    documented = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield from re.findall(r"^_[a-zA-Z]\w*", node.attr)
        elif isinstance(node, ast.Constant) and id(node) not in documented:
            yield from re.findall(r"(?:^|[.:])(_[a-zA-Z]\w*)", str(node.value))
        elif isinstance(node, ast.ImportFrom):
            words = " ".join([node.module, *(alias.name for alias in node.names)])
            yield from re.findall(r"\b_[a-zA-Z]\w*", words)


def test_the_adapter_uses_few_private_names_and_keeps_dynamo_in_one_folder():
    text = "".join(path.read_text() for path in ADAPTER)
    own = set(re.findall(r"(?:def |self\.)(_\w+)", text)) | {"_primitive_cache_summary"}
    own |= {"_replace", "_as"}  # A public method of named tuples, and the end of `view_as`.
    used = {name for path in ADAPTER for name in private_names(path)} - own - SAVED_FIELDS
    assert 20 < len(used) <= 30, sorted(used)
    for path in SOURCES:
        assert "unittest" not in {name.partition(".")[0] for name in imports(path)}, path
        assert "torch._dynamo" not in path.read_text() or path.parent.name == "capture", path


def test_no_module_shadows_a_public_function():
    assert not RANKS.keys() & set(pc.__all__)


def test_import_loads_nothing_heavy_and_ignores_the_users_modules(tmp_path):
    for name in ("policies", "bench", "envconfig"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    python(
        """
        assert pc.PrimitiveCache().get_or_create(1, int) == 0
        assert not {"pydantic", "torch", "cupy", "matplotlib"} & sys.modules.keys()
        assert "libdnnl" not in open("/proc/self/maps").read()
        import primitive_cache.bench.cli
        pc.relu(rand(2))
    """,
        cwd=tmp_path,
    )


def test_the_wheel_holds_every_source_file_even_without_the_symlinks(tmp_path):
    listing = subprocess.run(["git", "ls-files"], cwd=ROOT, capture_output=True, text=True)
    if listing.returncode:
        pytest.skip("this is not a git checkout")
    tracked = [name for name in listing.stdout.splitlines() if not (ROOT / name).is_symlink()]
    for name in tracked:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    expected = {
        "primitive_cache/" + name.removeprefix("primitive_cache/")
        for name in tracked
        if name.split("/")[0] in ("primitive_cache", "bench", "policies", "envconfig")
        and not name.startswith("bench/speed/")
    }
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_docs_name_every_public_name_and_their_links_lead_somewhere():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in pc.__all__ if not re.search(rf"[`.]{name}\b", text)] == []
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/cache.md",
        "docs/operators.md",
        "docs/policies.md",
        "docs/precision.md",
        "docs/pytorch.md",
        "docs/captures.md",
        "docs/tables.md",
    ],
)
def test_the_docs_examples_run(tmp_path, name):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(), re.DOTALL)
    assert blocks
    python("\n".join(blocks), cwd=tmp_path)
