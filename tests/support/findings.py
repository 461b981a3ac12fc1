"""What a check says about a checkpoint itself, in a form that is short to assert on."""

import repack
from tests.support.paths import CHECKPOINTS

ABOUT_THE_PRODUCER = ("transformers-misreads", "weight-file-names", "legacy-config")


def faults(folder, depth="weights", *, skip=ABOUT_THE_PRODUCER, **options):
    findings = repack.check(folder, depth=depth, **options).findings
    return [f for f in findings if not f.predicted and f.code not in skip]


def new_findings(report, fixture):
    """Those that the fixture did not have before it was edited."""
    original = repack.check(CHECKPOINTS / fixture, depth="weights")
    before = {(f.code, f.message) for f in original.findings}
    return [f for f in report.findings if (f.code, f.message) not in before]


def sole_fault(folder, code, severity, *texts, **options):
    """Asserts that there is exactly one such finding, and that it mentions each of `texts`."""
    found = faults(folder, **options)
    assert [(f.code, f.severity) for f in found] == [(code, severity)], [f.message for f in found]
    for text in texts:
        assert text in found[0].message
    return found[0]


def assert_repaired(folder, **options):
    """Asserts that `fix` leaves nothing to find, and returns its output."""
    out = folder.with_name(f"{folder.name}-fixed")
    repack.fix(folder, out, **options)
    assert faults(out, **options) == []
    return out
