"""POST /v1/embeddings: a text's final hidden states, pooled and scaled to unit length."""

import asyncio
from typing import Annotated, Literal

import attrs
import fastapi
import msgspec
import torch
from msgspec import Meta

from omnirun.models.text.pooling import Pooling, Positions
from omnirun.request.payload import raw_bytes
from omnirun.request.prepared import PreparedRequest
from omnirun.request.request import Request
from omnirun.request.result import Result
from omnirun.serve.errors import ApiError, parse_body
from omnirun.serve.pacing import then_resting
from omnirun.serve.service import Service
from omnirun.serve.text.fields import RawPrompts, raw_prompts

router = fastapi.APIRouter()


class EmbeddingFields(msgspec.Struct, kw_only=True):
    """The body of POST /v1/embeddings."""

    input: RawPrompts
    model: str | None = None
    user: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    pooling: Positions | None = None

    def chosen_pooling(self, service: Service) -> Pooling:
        """The checkpoint's own, with the request's changes."""
        width = service.model.backbone.spec.hidden_size
        if (self.dimensions or 0) > width:
            raise ApiError(400, f"dimensions may be at most {width}, the width of this model.", "dimensions")
        declared = service.model.pooling
        if declared.obstacle and not self.pooling:
            message = (
                f"this checkpoint declares {declared.obstacle}, which omnirun cannot reproduce. "
                "For a vector of its hidden states that is not the checkpoint's own, set pooling to last or mean."
            )
            raise ApiError(400, message, "pooling")
        positions = self.pooling or declared.positions
        return attrs.evolve(declared, positions=positions, dimensions=self.dimensions or declared.dimensions)

    def requests(self, service: Service, pooling: Pooling) -> list[Request]:
        talker = {"max_tokens": 0} if service.speech_model.speech else None
        prompts = raw_prompts(self.input, "input")
        for prompt in prompts:
            if prompt.get("text"):
                prompt["text"] = pooling.prefix + prompt["text"]
        return [
            Request(**prompt, max_tokens=0, export=["hidden"], export_positions=pooling.positions, talker=talker)
            for prompt in prompts
        ]


@router.post("/v1/embeddings")
async def create_embeddings(http: fastapi.Request) -> fastapi.Response:
    service: Service = http.app.state.service
    fields = await asyncio.to_thread(parse_body, await http.body(), EmbeddingFields)
    pooling = fields.chosen_pooling(service)
    requests = await asyncio.to_thread(fields.requests, service, pooling)
    running = await service.start(requests, http.state.cleanup, streams=False)
    results = [result async for result in running.chunks]
    results.sort(key=lambda result: result.index)
    data = await asyncio.to_thread(lambda: [_encoded_embedding(result, fields, pooling) for result in results])
    tokens = sum(request.prompt.length for request in running.processed if isinstance(request, PreparedRequest))
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    body = {"object": "list", "data": data, "model": service.model_name, "usage": usage}
    return fastapi.Response(await asyncio.to_thread(msgspec.json.encode, body), media_type="application/json")


def _encoded_embedding(result: Result, fields: EmbeddingFields, pooling: Pooling) -> msgspec.Raw:
    with then_resting():
        pooled = result.tensors["hidden"][0, : pooling.dimensions]
        vector = torch.nn.functional.normalize(pooled.float(), dim=0)
        embedding = raw_bytes(vector) if fields.encoding_format == "base64" else vector.tolist()
        return msgspec.Raw(msgspec.json.encode({"object": "embedding", "index": result.index, "embedding": embedding}))
