"Run a notebook, and print its prose, its code and what the code shows."

import sys
import tempfile
from pathlib import Path
from textwrap import indent

from execnb.shell import CaptureShell
from fastcore.nbio import read_nb
from fastcore.xtras import working_directory
from tidy_outputs import as_seen


def shown(output: dict) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        return "(a plot, which Jupyter shows here)"
    return as_seen("".join(output.get("text") or data.get("text/plain", "")))


def run(path: Path) -> None:
    shell, cells = CaptureShell(), read_nb(path).cells
    for cell in cells:
        hidden = cell.source.startswith("#| hide")
        if not hidden:
            print(
                cell.source if cell.cell_type == "markdown" else indent(cell.source, "  | ", lambda line: True),
                end="\n\n",
            )
        if cell.cell_type == "code":
            outputs = shell.run(cell.source)
            if shell.exc:
                raise shell.exc
            if not hidden and (text := "\n".join(filter(None, (shown(output).rstrip() for output in outputs)))):
                print(indent(text, "    "), end="\n\n", flush=True)


if __name__ == "__main__":
    notebook = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, working_directory(scratch):
        run(notebook)
