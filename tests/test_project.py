"""The layout, and the examples in the docs."""

import re
import shlex
from pathlib import Path

import pytest
from scenes import ROOT


def read(page):
    return (ROOT / page).read_text("utf-8")


LAYERS = re.findall(r"^\| `(\w+)` \|", read("docs/architecture.md"), re.M)
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]


def test_every_folder_has_its_place():
    assert {path.parent.name for path in (ROOT / "src" / "tiepoint").glob("*/*.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_to_earlier_folders(layer):
    files = (ROOT / "src" / "tiepoint" / layer).glob("*.py")
    source = "".join(path.read_text("utf-8") for path in files)
    imported = set(re.findall(r"from tiepoint\.(\w+)", source))
    assert source
    assert not re.search(r"^\s*(from \.|import tiepoint\.)", source, re.M)  # they would go unseen
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", [p for p in PAGES if re.search("```(sh|python)", read(p))])
def test_examples_run(run, page):
    for module in {"docs/collections.md": ["pycolmap"], "docs/training.md": ["torch", "onnx"]}.get(
        page, []
    ):
        pytest.importorskip(module)
    Path("examples").symlink_to(ROOT / "examples")
    text = read(page)
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, {})
    for block in re.findall(r"```sh\n(.*?)```", text, re.S):
        for command in re.findall(r"\btiepoint (.*)", block):
            assert run(*shlex.split(command))[0] == 0
