"""The server's routes."""

import time
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse
from starlette.concurrency import run_in_threadpool

from ..options.option import Option
from . import bodies, errors, previews
from .access import Access, AccessMiddleware
from .fields import CONTENT_QUERY, IMAGE_FIELDS, LIST_QUERY, VIDEO_FIELDS
from .images import ImageJobs
from .job_queue import JobQueue
from .limits import Limits
from .records import Record
from .request_parser import RequestParser
from .videos import VideoJobs


def _poll_after(record: Record) -> dict[str, str]:
    """The header that tells OpenAI's client when to poll again. Its default, a second, is long for a short job."""
    age = time.time() - record["created_at"]
    return {"openai-poll-after-ms": str(250 if record["status"] == "queued" else int(min(max(25, 20 * age), 1000)))}


def create(parser: RequestParser, queue: JobQueue, folder: Path, name: str, access: Access, limits: Limits) -> FastAPI:
    """`name` is the model's name, as clients see it, and `folder` keeps the jobs."""
    videos, images = VideoJobs(folder, parser, queue, limits.max_kept), ImageJobs(folder, parser, queue)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "seqpar"}
    app = FastAPI(openapi_url=None)
    app.add_middleware(AccessMiddleware, access=access)
    errors.install(app)

    def query(request: Request, known: dict[str, Option] | None = None) -> dict[str, Any]:
        return bodies.checked(request.query_params.multi_items(), known or {}, limits)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": queue.state, "queued": len(queue)}, 503 if queue.state == "down" else 200)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{id:path}")
    async def retrieve_model(id: str) -> Response:
        if id != name:
            raise errors.ApiError(404, "model_not_found", f"the model here is {name}", "model")
        return JSONResponse(card)

    @app.post("/v1/videos")
    async def create_video(request: Request) -> Response:
        fields = await bodies.read(request, VIDEO_FIELDS, limits)
        return JSONResponse(await run_in_threadpool(videos.create, fields, name))

    @app.get("/v1/videos")
    async def list_videos(request: Request) -> Response:
        return JSONResponse(videos.page(**query(request, LIST_QUERY)))

    @app.get("/v1/videos/{id}")
    async def retrieve_video(id: str, request: Request) -> Response:
        query(request)
        return JSONResponse(record := videos.get(id), headers=_poll_after(record))

    @app.delete("/v1/videos/{id}")
    def delete_video(id: str, request: Request) -> Response:
        query(request)
        videos.delete(id)
        return JSONResponse({"id": id, "object": "video.deleted", "deleted": True})

    @app.get("/v1/videos/{id}/content")
    def video_content(id: str, request: Request) -> Response:
        variant, path = query(request, CONTENT_QUERY).get("variant", "video"), videos.content(id)
        if variant == "video":
            return FileResponse(path, media_type="video/mp4", filename=path.name)
        return Response(previews.preview(path, variant), media_type=f"image/{previews.FORMATS[variant]}")

    @app.post("/v1/images/generations")
    async def generate_images(request: Request) -> Response:
        fields = await bodies.read(request, IMAGE_FIELDS, limits)
        return JSONResponse(await images.generate(fields, request.is_disconnected))

    @app.get("/v1/images/{id}/content")
    def image_content(id: str, request: Request) -> Response:
        query(request)
        return FileResponse(images.content(id), media_type="image/png")

    return app
