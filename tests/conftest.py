pytest_plugins = ["tests.support.hub_fixtures"]
