import os

pytest_plugins = ["tests.support.hub_fixtures"]

os.environ.setdefault("GOMP_SPINCOUNT", "0")  # torch's idle threads would starve other workers
