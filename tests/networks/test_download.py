from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub import constants

from custom.errors import InputError
from custom.networks import SliceEncoder


def test_a_hub_timeout_of_years_still_reaches_the_hub_and_its_refusal_is_explained(tmp_path, monkeypatch):
    asked = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/{{filename}}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(InputError, match="Could not fetch the weights"):
            SliceEncoder("resnet18.a1_in1k", pretrained=True)
        hub.shutdown()
    assert "/timm/resnet18.a1_in1k/model.safetensors" in asked
