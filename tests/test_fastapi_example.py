import numpy as np
from fastapi.testclient import TestClient

from examples.fastapi_app import app
from tests.support.models import Function, spec


def test_bytes_go_both_ways_as_base64(serve, server, namespace, monkeypatch):
    def flip(image):
        return {"flipped": np.array([each[::-1] for each in image], object)}

    monkeypatch.setenv("TENSORQ_URL", server.url)
    monkeypatch.setenv("TENSORQ_NAMESPACE", namespace)
    serve(
        Function(flip, {"image": spec(None, dtype="bytes")}, {"flipped": spec(None, dtype="bytes")})
    )
    with TestClient(app) as http:
        reply = http.post("/models/m/predict", json={"image": [{"b64": "/9gA"}, "text"]})
        assert reply.json() == {"flipped": [{"b64": "ANj/"}, "txet"]}
        reply = http.post("/models/m/predict", json={"image": [{"b64": "no!"}]})
        assert (reply.status_code, "base64" in reply.text) == (422, True)
