"""An HTTP front for any model.

    pip install fastapi uvicorn
    uvicorn examples.fastapi_app:app

Concurrent HTTP requests share one client, and so share round trips and batches. Bytes, such as a
JPEG, go both ways as {"b64": "..."}.
"""

import base64
import json
import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

import tensorq

STATUS = {
    tensorq.InvalidInput: 422,
    tensorq.ModelError: 422,  # The model works on other inputs, so a retry would not help.
    tensorq.UnknownRequest: 404,
    tensorq.QueueFull: 429,
    tensorq.BrokerUnavailable: 503,
    tensorq.WaitTimeout: 504,
}


@asynccontextmanager
async def lifespan(app):
    async with tensorq.AsyncClient(namespace=os.environ.get("TENSORQ_NAMESPACE", "tq")) as client:
        yield {"client": client}


app = FastAPI(lifespan=lifespan)


@app.exception_handler(tensorq.TensorqError)
async def on_error(request: Request, error: tensorq.TensorqError):
    return JSONResponse({"error": str(error)}, STATUS.get(type(error), 500))


def with_bytes(value):
    """The JSON value, with each {"b64": ...} in it decoded."""
    if isinstance(value, list):
        return [with_bytes(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != {"b64"}:
        return {name: with_bytes(item) for name, item in value.items()}
    try:
        return base64.b64decode("".join(str(value["b64"]).split()), b"-_", validate=True)
    except ValueError as error:
        raise tensorq.InvalidInput(f"b64 is not valid base64: {error}") from None


def reply(result):
    """Python's json writes a NaN, which FastAPI's own response would raise on."""
    return Response(json.dumps(result.to_dict()), media_type="application/json")


@app.post("/models/{model}/predict")
async def predict(request: Request, model: str, inputs: dict):
    return reply(await request.state.client.predict(model, with_bytes(inputs), timeout=10))


@app.put("/models/{model}/requests/{id}", status_code=202)
async def submit(request: Request, model: str, id: str, inputs: dict):
    """Safe to retry: the same id with the same inputs is the same request."""
    handle = await request.state.client.submit(model, with_bytes(inputs), id=id)
    return {"id": handle.id}


@app.get("/models/{model}/requests/{id}")
async def collect(request: Request, model: str, id: str):
    try:
        return reply(await request.state.client.attach(model, id).result(timeout=0))
    except tensorq.WaitTimeout as error:
        return JSONResponse({"waiting": str(error)}, 202)
