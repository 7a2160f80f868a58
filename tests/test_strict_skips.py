import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "source",
    [
        "pytest.importorskip('absent_extra')",
        "@pytest.mark.skipif(True, reason='absent_extra')\ndef test_skipped(): pass",
    ],
    ids=["module", "test"],
)
def test_only_an_expected_skip_passes(tmp_path, source):
    (tmp_path / "test_a.py").write_text(f"import pytest\n{source}")
    (tmp_path / "test_b.py").write_text("def test_passes(): pass")
    own = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    for allowed, passes in (("absent_extra", True), ("something else", False)):
        command = [sys.executable, "-m", "pytest", "-p", "strict_skips", "--allow-skip", allowed]
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | own, capture_output=True)
        assert (done.returncode == 0, b"not expected" in done.stdout) == (passes, not passes)
