"""The properties of llama.cpp's server that Frigate reads."""

from fastapi import APIRouter

from vlm_pipeline.ui.server.failures import Json
from vlm_pipeline.ui.server.protocols.embeddings import MEDIA_MARKER
from vlm_pipeline.ui.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter()

    @router.get("/props")
    @router.get("/upstream/{name:path}/props")
    async def properties() -> Json:
        return {
            "model_alias": service.name,
            "total_slots": service.models.batch_size,
            "default_generation_settings": {"n_ctx": service.context_length},
            "modalities": {"vision": service.has_vision, "audio": False},
            # Frigate looks for this word in it.
            "chat_template": "{# enable_thinking #}" if service.thinks else "",
            "chat_template_caps": {"supports_tools": service.tool_format is not None},
            "media_marker": MEDIA_MARKER,
        }

    return router
