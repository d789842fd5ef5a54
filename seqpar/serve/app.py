"""The server's routes."""

import re
from pathlib import Path
from typing import Any

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from starlette.concurrency import run_in_threadpool

from . import descriptions, downloads, errors, field_values
from .access import Access, AccessMiddleware
from .bodies import BodyReader
from .fields import ContentQuery, EditBody, Fields, ImageBody, ListQuery, VideoBody
from .jobs.images import ImageJobs
from .jobs.queue import JobQueue
from .jobs.videos import VideoJobs
from .limits import Limits

_PAGE = Path(__file__).with_name("page")
_PAGE_FILES = {"/": "index.html"} | {f"/{x.name}": x.name for x in _PAGE.iterdir() if x.suffix in (".js", ".css")}
_PAGE_POLICY = "default-src 'self'; img-src 'self' blob: data:; media-src 'self' blob:; frame-ancestors 'none'"
_PAGE_HEADERS = {"content-security-policy": _PAGE_POLICY, "cache-control": "no-cache"}
# OpenAI's client keeps the first interval that it is told for the whole job, so it must suit long jobs too.
_POLL_AFTER = {"openai-poll-after-ms": "500"}


def create(
    videos: VideoJobs,
    images: ImageJobs,
    queue: JobQueue,
    card: dict[str, Any],
    access: Access,
    limits: Limits,
    root_path: str,
) -> FastAPI:
    """`card` describes the model, and `root_path` is the prefix under which a proxy shows the server."""
    app = FastAPI(title="seqpar", version="1", docs_url=None, redoc_url=None, responses=descriptions.ERROR_RESPONSES)
    app.add_middleware(AccessMiddleware, access=access, static_paths=_PAGE_FILES.keys())
    errors.install(app)
    bodies = BodyReader(limits)
    needs_prompt = "prompt" in card["fields"]

    def query(request: Request, model: type[Fields] = Fields) -> dict[str, Any]:
        return field_values.checked(request.query_params.multi_items(), model, limits)

    async def page(request: Request) -> Response:
        return FileResponse(_PAGE / _PAGE_FILES[request.scope["path"]], headers=_PAGE_HEADERS)

    for path in _PAGE_FILES:
        app.get(path, include_in_schema=False)(page)

    @app.get("/health")
    async def health() -> Response:
        found = queue.health
        return JSONResponse(found, 200 if found["status"] in ("ok", "restarting") else 503)

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        text = prometheus_client.generate_latest(queue.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{id:path}")
    async def retrieve_model(id: str) -> Response:
        if id != card["id"]:
            raise errors.ApiError(404, "model_not_found", f"the model here is {card['id']}", "model")
        return JSONResponse(card)

    @app.post("/v1/videos", openapi_extra=descriptions.body(VideoBody, needs_prompt))
    async def create_video(request: Request) -> Response:
        async with bodies.fields(request, VideoBody) as fields:
            return JSONResponse(await run_in_threadpool(videos.create, fields, card["id"]))

    @app.get("/v1/videos", openapi_extra=descriptions.query(ListQuery))
    async def list_videos(request: Request) -> Response:
        return JSONResponse(videos.page(**query(request, ListQuery)))

    @app.get("/v1/videos/{id}")
    async def retrieve_video(id: str, request: Request) -> Response:
        query(request)
        return JSONResponse(videos.get(id), headers=_POLL_AFTER)

    @app.delete("/v1/videos/{id}")
    def delete_video(id: str, request: Request) -> Response:
        query(request)
        videos.delete(id)
        return JSONResponse({"id": id, "object": "video.deleted", "deleted": True})

    @app.get("/v1/videos/{id}/content", response_class=Response, openapi_extra=descriptions.query(ContentQuery))
    def video_content(id: str, request: Request) -> Response:
        variant = query(request, ContentQuery).get("variant", "video")
        path = videos.content(id)
        return downloads.Download(path, "video/mp4", True) if variant == "video" else downloads.preview(path, variant)

    async def make_images(request: Request, model: type[Fields]) -> Response:
        async with bodies.fields(request, model) as fields:
            if model is EditBody and "image" not in fields:
                raise errors.ApiError(400, "missing_required_parameter", "image is required", "image")
            entries = await run_in_threadpool(images.submit, fields)
        forwarded = request.headers.get("x-forwarded-prefix", "")
        prefix = (root_path or (forwarded if re.fullmatch(r"(/[\w.~-]+)+/?", forwarded) else "")).rstrip("/")
        return JSONResponse(
            await images.answer(entries, fields.get("response_format"), prefix, request.is_disconnected)
        )

    @app.post("/v1/images/generations", openapi_extra=descriptions.body(ImageBody, needs_prompt))
    async def generate_images(request: Request) -> Response:
        return await make_images(request, ImageBody)

    @app.post("/v1/images/edits", openapi_extra=descriptions.body(EditBody, needs_prompt))
    async def edit_images(request: Request) -> Response:
        return await make_images(request, EditBody)

    @app.get("/v1/images/{id}/content", response_class=Response)
    def image_content(id: str, request: Request) -> Response:
        query(request)
        return downloads.Download(images.content(id), "image/png", False)

    if access.api_key is not None:
        document = app.openapi()
        document.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"key": []}]
        document["paths"]["/health"]["get"]["security"] = []
    return app
