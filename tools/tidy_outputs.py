"Take the console's progress bars and the cells' timings out of the saved notebooks."

import re
from pathlib import Path

from fastcore.nbio import read_nb, write_nb


def as_seen(text: str) -> str:
    "`text` without what a carriage return overwrites, and without the bar that a sweep leaves when it stops early."
    return re.sub(r"[^\n]*\r(Epoch .*?\[.*?\](?![^\n]*\r))?", "", text)


def tidy(path: Path) -> None:
    notebook = read_nb(path)
    for cell in notebook.cells:
        cell["metadata"].pop("execution", None)
        for output in list(cell.get("outputs", ())):
            if "text" in output:
                output["text"] = as_seen("".join(output["text"])).splitlines(keepends=True)
                if not output["text"]:
                    cell["outputs"].remove(output)
    write_nb(notebook, path)


if __name__ == "__main__":
    for path in (Path(__file__).resolve().parent.parent / "nbs").rglob("*.ipynb"):
        tidy(path)
