"""Tightrope inside a FastAPI app, beside an ordinary onnxruntime session that it leaves alone.

    pip install fastapi uvicorn
    uvicorn --app-dir samples fastapi_app:app
    curl --data-binary @samples/coffee.jpg localhost:8000/classify
    curl 'localhost:8000/fahrenheit?celsius=20'

In a host program the budget bounds what Tightrope adds. Uploads are the app's own, so it limits them itself.
"""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import numpy as np
import onnx
import onnxruntime
from fastapi import FastAPI, HTTPException, Request

from tightrope import BudgetError, Busy, InputError, Pipeline

LARGEST_UPLOAD = 10 << 20
# Stands for a model that the app had before it used Tightrope.
OWN_MODEL = """
<ir_version: 9, opset_import: ["": 17]>
convert (float[N] celsius) => (float[N] fahrenheit) <float slope = {1.8}, float offset = {32}> {
    scaled = Mul(celsius, slope)
    fahrenheit = Add(scaled, offset)
}
"""


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    model = onnx.parser.parse_model(OWN_MODEL).SerializeToString()
    app.state.session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    with Pipeline.load(os.environ.get("PIPELINE", "classify"), memory="192MiB", max_pending=32) as pipeline:
        app.state.pipeline = pipeline
        yield


app = FastAPI(lifespan=lifespan)


@app.post("/classify")
async def classify(request: Request) -> dict[str, Any]:
    photo = bytearray()
    async for chunk in request.stream():
        photo += chunk
        if len(photo) > LARGEST_UPLOAD:
            raise HTTPException(413, f"a photo may have at most {LARGEST_UPLOAD:,} bytes")
    try:
        # Bytes, and never a client's text: a pipeline takes a `str` for the path of a file.
        result = await app.state.pipeline.arun(bytes(photo))
    except InputError as error:
        raise HTTPException(400, str(error)) from None
    except BudgetError as error:
        raise HTTPException(413, str(error)) from None
    except Busy:
        raise HTTPException(503, "too many photos are waiting; try again shortly") from None
    return result.to_dict()


@app.get("/fahrenheit")
def fahrenheit(celsius: float) -> float:
    (converted,) = app.state.session.run(None, {"celsius": np.array([celsius], np.float32)})
    return float(converted[0])
