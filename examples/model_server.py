"""A text classifier behind an ASGI app. Requests share padded batches, off the event loop.

Run this file for a demonstration, or serve it: `uvicorn model_server:app`.
"""

import asyncio
import collections
import contextlib
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from carpool import Batcher, QueueFullError, QueueTimeoutError

VOCABULARY = 4_096
LONGEST = 128
TOKEN_BUDGET = 1_024
TRAINING = {
    "billing": ["refund my last payment", "the invoice shows a wrong price", "card charged twice"],
    "delivery": ["my parcel has not arrived", "track the shipment", "courier left the wrong box"],
    "account": ["reset my password", "cannot log in to the account", "change my email address"],
}


def tokenize(text):
    """Zero is kept for padding."""
    return [1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in text.lower().split()]


def pad(batch):
    tokens = np.zeros((len(batch), max(map(len, batch))), dtype=np.int32)
    for row, each in zip(tokens, batch, strict=True):
        row[: len(each)] = each
    return tokens


class Classifier:
    """Naive Bayes over hashed words."""

    def __init__(self, examples):
        counts = np.full((VOCABULARY, len(examples)), 0.1)
        for label, texts in enumerate(examples.values()):
            np.add.at(counts[:, label], tokenize(" ".join(texts)), 1)
        self.weights = np.log(counts / counts.sum(axis=0))
        self.weights[0] = 0
        self.labels, self.shapes = list(examples), collections.deque(maxlen=1_000)

    def __call__(self, batch):
        """A row of probabilities for each list of tokens."""
        tokens = pad(batch)
        self.shapes.append(tokens.shape)
        scores = self.weights[tokens].sum(axis=1)
        odds = np.exp(scores - scores.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)


model = Classifier(TRAINING)
predictions = Batcher(
    model,
    max_size=64,
    # The model has one thread. While it works, the loop takes requests and fills the next batch.
    executor=ThreadPoolExecutor(1),
    # A batch costs its longest text times its length, so that is what the cap counts.
    weight=len,
    padded=True,
    max_weight=TOKEN_BUDGET,
    # Under overload, a quick refusal serves a client better than an answer it no longer wants.
    max_queue_time="5s",
    max_pending=10_000,
)


async def classify(request):
    tokens = tokenize(request.query_params.get("text", ""))
    if not 0 < len(tokens) <= LONGEST:
        return JSONResponse({"error": f"text must have from 1 to {LONGEST} words"}, 422)
    try:
        probabilities = await predictions.load(tokens)
    except (QueueTimeoutError, QueueFullError):
        return JSONResponse({"error": "overloaded"}, 503, {"Retry-After": "1"})
    best = probabilities.argmax()
    return JSONResponse({"label": model.labels[best], "probability": probabilities[best]})


@contextlib.asynccontextmanager
async def lifespan(app):
    async with predictions:
        yield


app = Starlette(routes=[Route("/classify", classify)], lifespan=lifespan)


async def main():
    questions = {
        "where is my parcel": "delivery",
        "I forgot my password": "account",
        "please refund the payment " * 20: "billing",
    }
    texts = [*questions] * 100
    transport = httpx.ASGITransport(app)
    async with httpx.AsyncClient(transport=transport, base_url="http://model") as client:
        replies = await asyncio.gather(
            *(client.get("/classify", params={"text": t}) for t in texts)
        )
    assert [reply.json()["label"] for reply in replies] == [questions[text] for text in texts]
    largest = max(rows * columns for rows, columns in model.shapes)
    print(f"{len(texts)} requests in {len(model.shapes)} batches, of at most {largest} tokens")
    assert len(model.shapes) < len(texts) / 5
    assert largest <= TOKEN_BUDGET


if __name__ == "__main__":
    asyncio.run(main())
