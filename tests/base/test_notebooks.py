"Each source notebook takes one idea at a time, and has an example that asserts."

import ast
import json
import re
from pathlib import Path

CORE = Path(__file__).parents[2] / "nbs" / "core"


def code_cells():
    for file in sorted(CORE.rglob("[!.]*.ipynb")):
        cells = json.loads(file.read_text(encoding="utf-8"))["cells"]
        yield str(file.relative_to(CORE)), ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


def definitions(cell):
    return [node.name for node in ast.parse(cell).body if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def test_each_notebook_has_an_example_that_asserts():
    def asserts(cell):
        return "#| export" not in cell and re.search(r"\bassert|\btest_\w+\(|ExceptionExpected\(|expect_fail\(", cell)

    assert not [name for name, cells in code_cells() if not any(map(asserts, cells))]


def test_no_exported_cell_has_three_definitions():
    exported = [(name, definitions(cell)) for name, cells in code_cells() for cell in cells if "#| export" in cell]
    assert not [(name, names) for name, names in exported if len(names) > 2]
