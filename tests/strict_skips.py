"""A pytest plug-in for CI, where everything is installed: `-p strict_skips` fails any skip.

`--allow-skip TEXT` lets through those whose reason contains TEXT.
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--allow-skip", action="append", default=[], metavar="TEXT")


def judged(report, config):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not any(text in reason for text in config.getoption("--allow-skip")):
            report.outcome, report.longrepr = "failed", f"a skip that was not expected: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return judged((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return judged((yield), collector.config)
