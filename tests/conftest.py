import pytest
from scenes import LEFT, RIGHT, SHARED, STEREO

import tiepoint
from tiepoint.cli.app import main


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not SHARED.is_dir():
        pytest.skip("the data folder is absent")


@pytest.fixture(scope="session")
def stereo():
    return tiepoint.match(LEFT, RIGHT, **STEREO)


@pytest.fixture
def run(monkeypatch, capfd, tmp_path):
    """Run the command in a scratch folder, for its exit status, output and messages."""

    def command(*arguments):
        monkeypatch.setattr("sys.argv", ["tiepoint", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capfd.readouterr()

    monkeypatch.chdir(tmp_path)
    return command
