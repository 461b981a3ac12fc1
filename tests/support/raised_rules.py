"""`pytest --every-rule` fails unless each rule gave a finding in some test."""

import pytest

from repack.validate import rule
from repack.validate.catalog import all_rules
from repack.validate.finding import Finding

raised = set()


def pytest_addoption(parser):
    parser.addoption("--every-rule", action="store_true", help=__doc__)


def pytest_configure():
    def noted_finding(code, *fields):
        raised.add(code)
        return Finding(code, *fields)

    rule.Finding = noted_finding


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    raised.update(getattr(node, "workeroutput", {}).get("raised", ()))


def pytest_sessionfinish(session):
    config, silent = session.config, [each.code for each in all_rules() if each.code not in raised]
    if hasattr(config, "workeroutput"):
        config.workeroutput["raised"] = sorted(raised)
    elif silent and config.getoption("every_rule"):
        print(f"\nNo test raised these rules: {', '.join(silent)}")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
