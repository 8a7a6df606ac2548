"Take progress bars, timings and this computer's paths out of the saved notebooks."

import re
import tempfile
from pathlib import Path

from fastcore.nbio import read_nb, write_nb

# Warnings that fastai itself causes on a recent PyTorch or pandas, whatever the page does.
UNRELATED = ("The given NumPy array is not writable", "`torch.jit.script` is deprecated")


def without_bars(text: str) -> str:
    "`text` without what a carriage return overwrites, and without the bar that a sweep leaves when it stops early."
    return re.sub(r"[^\n]*\r(Epoch .*?\[.*?\](?![^\n]*\r))?", "", text)


def without_places(text: str) -> str:
    "`text` with each warning as its class and message, without the file before it and the line of source after it."
    warning = r"^\S+:\d+: (\w*Warning: .*\n(?:  (?:note|fix): .*\n)*)(?:  .*\n)?"
    return re.sub(warning, lambda m: "" if any(known in m[1] for known in UNRELATED) else m[1], text, flags=re.M)


def as_seen(text: str) -> str:
    return without_places(without_bars(text))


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
    scratch = re.escape(tempfile.gettempdir()) + r"/tmp\w{8}/"  # the folder that a page makes for its files
    path.write_text(re.sub(scratch, "", path.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    for path in (Path(__file__).resolve().parent.parent / "nbs").rglob("*.ipynb"):
        tidy(path)
