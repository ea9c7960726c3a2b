"""`scripts/gpu` on a host without a network, whose CuPy is in a virtual environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support import ROOT

INSTALLED = Path(sysconfig.get_path("purelib"))
ABSENT = "cachetools", "onednn", "primitive_cache", "__editable__"


def test_it_names_what_the_host_lacks_and_takes_that_from_wheels(tmp_path):
    if not list(INSTALLED.glob("cupy")) or not list(INSTALLED.glob("cachetools")):
        pytest.skip("this needs CuPy and our dependencies in one environment")
    host, checkout = tmp_path / "host", tmp_path / "checkout"
    venv.create(host, symlinks=True)
    (packages,) = host.glob("lib/*/site-packages")
    for path in INSTALLED.iterdir():
        if not path.name.startswith(ABSENT):
            (packages / path.name).symlink_to(path)
    before = set(packages.iterdir())
    unwanted = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__", "build", "wheels")
    shutil.copytree(ROOT, checkout, symlinks=True, ignore=unwanted)

    def run():
        offline = {"PIP_NO_INDEX": "1", "CUDA_VISIBLE_DEVICES": ""}
        variables = os.environ | offline | {"PYTHON": str(host / "bin/python")}
        return subprocess.run(
            [checkout / "scripts/gpu"], env=variables, capture_output=True, text=True
        )

    done = run()
    version = "{}.{}".format(*sys.version_info)
    assert done.returncode == 2, done.stderr
    assert done.stderr.count(f"scripts/gpu wheels {version} 'cachetools>=6.1'\n") == 1

    (metadata,) = INSTALLED.glob("cachetools-*.dist-info")
    (checkout / "wheels").mkdir()
    with zipfile.ZipFile(checkout / f"wheels/{metadata.stem}-py3-none-any.whl", "w") as wheel:
        for path in (*metadata.glob("*"), *INSTALLED.glob("cachetools/*.py")):
            wheel.write(path, path.relative_to(INSTALLED))
    done = run()
    assert "policy " in done.stdout and "none usable: CuPy 14" in done.stdout, done.stderr
    assert done.returncode == 2 and "no GPU" in done.stderr
    assert set(packages.iterdir()) == before
