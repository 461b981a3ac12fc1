import os

pytest_plugins = ["tests.support.hub_fixtures", "tests.support.raised_rules"]

os.environ.setdefault("GOMP_SPINCOUNT", "0")  # torch's idle threads would starve other workers
