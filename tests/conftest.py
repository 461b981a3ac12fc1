import os

pytest_plugins = ["tests.support.hub_fixtures"]

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # torch's idle threads would starve other workers
