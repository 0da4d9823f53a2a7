"""An HTTP front for any model: uvicorn examples.fastapi_app:app

Concurrent HTTP requests share one client, and so share round trips and batches.
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

import tensorq

STATUS = {
    tensorq.InvalidInput: 422,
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


def as_lists(result):
    return {name: tensor.tolist() for name, tensor in result.items()}


@app.post("/models/{model}/predict")
async def predict(request: Request, model: str, inputs: dict):
    return as_lists(await request.state.client.predict(model, inputs, timeout=10))


@app.put("/models/{model}/requests/{id}", status_code=202)
async def submit(request: Request, model: str, id: str, inputs: dict):
    """Safe to retry: the same id with the same inputs is the same request."""
    handle = await request.state.client.submit(model, inputs, id=id)
    return {"id": handle.id}


@app.get("/models/{model}/requests/{id}")
async def collect(request: Request, model: str, id: str):
    try:
        return as_lists(await request.state.client.attach(model, id).result(timeout=0))
    except tensorq.WaitTimeout as error:
        return JSONResponse({"waiting": str(error)}, 202)
