"""The routes for those who run a gateway: its health, metrics, models and OpenAPI page."""

from importlib.resources import files

from prometheus_client import CONTENT_TYPE_LATEST

from ..calls.metrics import Metrics
from ..calls.models import Models
from .routes import Reply, Request, Route, reply


class Operations:
    def __init__(self, models: Models, metrics: Metrics) -> None:
        self._models = models
        self._metrics = metrics
        self._openapi_page = files(__package__).joinpath("openapi.json").read_bytes()
        self.routes = [
            Route("GET", "/livez|/v2/health/live", self._live, is_health=True),
            Route("GET", "/readyz|/v2/health/ready", self._ready, is_health=True),
            Route("GET", "/metrics", self._measure),
            Route("GET", r"/openapi\.json", self._openapi),
            Route("GET", "/v1/models/?", self._list),
        ]

    async def _live(self, _: Request) -> Reply:
        return reply({"live": True})

    async def _ready(self, _: Request) -> Reply:
        is_ready = await self._models.is_ready()
        return reply({"ready": is_ready}, 200 if is_ready else 503)

    async def _measure(self, _: Request) -> Reply:
        return Reply(self._metrics.page(), 200, {"Content-Type": CONTENT_TYPE_LATEST})

    async def _openapi(self, _: Request) -> Reply:
        return Reply(self._openapi_page)

    async def _list(self, _: Request) -> Reply:
        models = [
            {"name": status.model, "workers": len(status.workers), "backlog": status.backlog}
            for status in await self._models.statuses()
        ]
        return reply({"models": models})
