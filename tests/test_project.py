"""The layout, and the examples in the docs."""

import re
import shlex
from pathlib import Path

import pytest
from scenes import ROOT

LAYERS = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.M)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_to_earlier_folders(layer):
    files = (ROOT / "src" / "tiepoint" / layer).glob("*.py")
    source = "".join(path.read_text("utf-8") for path in files)
    imported = set(re.findall(r"from tiepoint\.(\w+)", source))
    assert source
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize("page", ["README.md", "docs/matching.md", "docs/registration.md"])
def test_examples_run(run, page):
    Path("examples").symlink_to(ROOT / "examples")
    text = (ROOT / page).read_text("utf-8")
    for code in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(code, {})
    for block in re.findall(r"```sh\n(.*?)```", text, re.S):
        for command in re.findall(r"\btiepoint (.*)", block):
            assert run(*shlex.split(command))[0] == 0
