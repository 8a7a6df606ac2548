"The wheel, built from the source distribution as an index would build it."

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.slow
def test_the_wheel_holds_the_typed_package_and_nothing_else():
    shutil.copytree(ROOT, "source", ignore=shutil.ignore_patterns(".*", "*.egg-info", "build", "_docs", "_proc"))
    subprocess.run([sys.executable, "-m", "build", "source", "--outdir", "dist"], check=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        shipped = {name for name in wheel.namelist() if ".dist-info/" not in name}
    modules = {path.relative_to(ROOT).as_posix() for path in (ROOT / "fastai_guard").rglob("*.py")}
    assert shipped == modules | {"fastai_guard/py.typed"}
