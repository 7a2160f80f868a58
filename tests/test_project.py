"""The layout, and the examples in the docs."""

import re
import shlex
from pathlib import Path

import pytest
from scenes import ROOT

LAYERS = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.M)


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


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(
            f"docs/{name}.md"
            for name in (
                "matching",
                "methods",
                "registration",
                "evaluation",
                "collections",
                "training",
            )
        ),
    ],
)
def test_examples_run(run, page):
    for module in {"docs/collections.md": ["pycolmap"], "docs/training.md": ["torch", "onnx"]}.get(
        page, []
    ):
        pytest.importorskip(module)
    Path("examples").symlink_to(ROOT / "examples")
    text = (ROOT / page).read_text("utf-8")
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, {})
    for block in re.findall(r"```sh\n(.*?)```", text, re.S):
        for command in re.findall(r"\btiepoint (.*)", block):
            assert run(*shlex.split(command))[0] == 0
