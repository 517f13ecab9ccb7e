"""Under CI, a test may skip only for what no CI machine can install."""

import os
import re

import pytest

# Reasons that name a GPU, the kind or version of torch, Apex, the data beside the checkout, or the Hub.
UNAVOIDABLE = re.compile(r"(?<!stand-in )\bGPUs?\b|CUDA (device|build)|torch \d|\bApex\b|shared/data|\bHub\b")


def _refuse_avoidable_skip(report):
    if (
        os.environ.get("CI", "").lower() in ("true", "1")
        and report.skipped
        and not hasattr(report, "wasxfail")
    ):
        reason = report.longrepr[2]
        if not UNAVOIDABLE.search(reason):
            report.outcome, report.longrepr = "failed", f"Under CI this test must run. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _refuse_avoidable_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _refuse_avoidable_skip((yield))
