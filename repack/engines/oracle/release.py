"""Which engine an interpreter has installed."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

from repack import wording
from repack.engines.releases import TITLES, Release, parse_release
from repack.errors import UsageError

_VERSIONS = """
import json, sys
from importlib.metadata import distributions
found = {name: next(iter(distributions(name=name)), None) for name in sys.argv[1:]}
print(json.dumps({name: package.version for name, package in found.items() if package}))
"""
_SECONDS = 60


def installed_release(python: str, wanted: str | None) -> Release:
    """`wanted` is what `--engine` says, which must agree. Raises UsageError."""
    releases = [parse_release(f"{name}=={number}") for name, number in _versions(python).items()]
    if not releases:
        engines = wording.listing(TITLES.values(), "nor")
        raise UsageError(f"--engine-python: {python} has neither {engines} installed")
    if wanted is None:
        return releases[0]
    named, has_number = parse_release(wanted), any(map(str.isdigit, wanted))
    for release in releases:
        if release.engine == named.engine and (release.version == named.version or not has_number):
            return release
    raise UsageError(f"--engine {wanted:.60} disagrees with {python}, which has {releases[0]}")


@cache
def _versions(python: str) -> dict[str, str]:
    command = [os.path.expanduser(python), "-c", _VERSIONS, *TITLES]  # noqa: PTH111 (it may be a bare name)
    try:
        reply = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=_SECONDS
        )
        return dict(json.loads(reply.stdout.splitlines()[-1]))
    except OSError as error:
        cause = "it is a folder. Name its bin/python" if Path(python).is_dir() else error.strerror
        raise UsageError(f"--engine-python: {python}: {cause}") from None
    except (subprocess.SubprocessError, IndexError, TypeError, ValueError):
        raise UsageError(f"--engine-python: {python} is not a working Python") from None
