"""Serve the model in this folder over HTTP. /predict has the shape of Hugging Face's text-embeddings-inference."""

import argparse
import asyncio
from typing import Any

import uvicorn
from classifier import Classifier
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError

MAX_BYTES, MAX_ROWS = 1_000_000, 64  # of one request
SHAPE = 'Send {"inputs": "a text"}, {"inputs": ["a", "pair"]}, or a batch: {"inputs": [["a text"], ["another"]]}.'


class PredictRequest(BaseModel, strict=True):
    inputs: str | list[str] | list[list[str]]
    raw_scores: bool = False


def refuse(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": message, "error_type": "Validation"}, status)


def create_app(model: Classifier) -> FastAPI:
    app, turn = FastAPI(openapi_url=None), asyncio.Lock()
    labels = model.config["labels"] or ["score"]

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    @app.post("/predict")
    async def predict(request: Request) -> Any:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BYTES:
                return refuse(413, f"The request is over the limit of {MAX_BYTES:,} bytes.")
        try:
            asked = PredictRequest.model_validate_json(body)
        except ValidationError:
            return refuse(422, f"The request is malformed. {SHAPE}")
        is_batch = bool(asked.inputs) and isinstance(asked.inputs[0], list)
        rows: Any = asked.inputs if is_batch else [asked.inputs]
        if len(rows) > MAX_ROWS:
            return refuse(413, f"The batch is over the limit of {MAX_ROWS} rows.")
        try:
            rows = list(map(model.clean, rows))
        except ValueError as error:
            return refuse(422, f"{error} {SHAPE}")
        async with turn:  # one request at a time has all the cores
            found = await asyncio.to_thread(model.run, rows)
        answers = [ranked(logits, out_of_scope, asked.raw_scores) for logits, out_of_scope in found]
        return answers if is_batch else answers[0]

    def ranked(logits: Any, out_of_scope: bool | None, raw: bool) -> list[dict[str, Any]]:
        scores = logits if raw or not model.config["labels"] else model.probabilities(logits)
        flag = {} if out_of_scope is None else {"out_of_scope": out_of_scope}
        return [{"label": labels[at], "score": float(scores[at]), **flag} for at in (-scores).argsort(kind="stable")]

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets other machines connect, with no password.")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--threads", type=int, default=0, help="The default is one for each core.")
    flags = parser.parse_args()
    uvicorn.run(create_app(Classifier(threads=flags.threads)), host=flags.host, port=flags.port)
