"""The manual's links lead somewhere, its Python example runs, and imports point one way."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_link_has_its_page_and_heading():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / name if name else page).read_text()
            headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]
            assert anchor in ["", *anchors], (page.name, name, anchor)


def test_the_python_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/commands.md").read_text(), re.S)
    names = {}
    exec(example, names)
    assert names["y"].shape == (16, 64)


def test_a_package_imports_only_those_before_it():
    order = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    assert len(order) == 10
    for rank, package in enumerate(order):
        for path in (ROOT / "tensorset" / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("tensorset."):
                    assert node.module.split(".")[1] not in order[rank + 1 :], path
