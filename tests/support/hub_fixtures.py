"""The `hub` fixture: a stand-in Hub that this process and its children talk to."""

import pytest
from huggingface_hub import constants, hf_api

from repack.checkpoint import remote_calls
from tests.support.stand_in_hub import StandInHub


@pytest.fixture
def hub(monkeypatch, tmp_path):
    home = tmp_path / "hf-home"
    with StandInHub() as hub:
        for name, value in hub.environment(home).items():
            monkeypatch.setenv(name, value)
        # huggingface_hub has read its environment already, when it was imported.
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(remote_calls, "RETRY_SECONDS", (0.01,) * 4)
        yield hub
