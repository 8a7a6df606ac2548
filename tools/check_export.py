"Fail unless the package is exactly what the notebooks export. The checkout is left as it is."

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PACKAGE = "fastai_guard"


def sources(root: Path) -> dict[str, str]:
    return {str(file.relative_to(root)): file.read_text(encoding="utf-8") for file in (root / PACKAGE).rglob("*.py")}


def exported() -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        shutil.copytree(ROOT / "nbs", scratch / "nbs", ignore=shutil.ignore_patterns(".*"))
        (scratch / PACKAGE).mkdir()
        for written_by_hand in ("pyproject.toml", f"{PACKAGE}/__init__.py"):
            shutil.copy(ROOT / written_by_hand, scratch / written_by_hand)
        subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=scratch, check=True)
        return sources(scratch)


if __name__ == "__main__":
    have, want = sources(ROOT), exported()
    if stale := sorted(name for name in have.keys() | want.keys() if have.get(name) != want.get(name)):
        sys.exit(f"These differ from what the notebooks export; edit nbs/ and run `make export`: {', '.join(stale)}")
    print(f"All {len(have)} modules equal what the notebooks export.")
