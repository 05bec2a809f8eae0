"""The properties of llama.cpp's server that Frigate reads."""

import asyncio

from fastapi import APIRouter, Request

from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.protocols.embeddings import MEDIA_MARKER
from vlm_pipeline.ui.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/props")
    @router.get("/upstream/{model:path}/props", include_in_schema=False)
    async def properties(request: Request) -> Json:
        name = request.path_params.get("model") or request.query_params.get("model")
        served = await asyncio.to_thread(service.menu.find, name) or service.menu.default
        return {
            "model_alias": served.name,
            "total_slots": service.slots(served.options).count,
            "default_generation_settings": {"n_ctx": served.card.context_length},
            "modalities": {"vision": served.card.has_vision, "audio": False},
            # Frigate looks for this word in it.
            "chat_template": "{# enable_thinking #}" if served.card.thinks else "",
            "chat_template_caps": {"supports_tools": served.card.tool_format is not None},
            "media_marker": MEDIA_MARKER,
        }

    return router
