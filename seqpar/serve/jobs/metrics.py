"""What `/metrics` reports, in Prometheus's format."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.queued = Gauge("seqpar_queued_jobs", "Jobs that wait.", registry=registry)
        self.running = Gauge(
            "seqpar_running_jobs", "Jobs that run, or whose files are being written.", registry=registry
        )
        self.replicas = Gauge("seqpar_ready_replicas", "Replicas that can run a job.", registry=registry)
        self.healthy = Gauge("seqpar_healthy", "1 while /health says ok.", registry=registry)
        self.jobs = Counter("seqpar_jobs", "Jobs that have ended.", ["outcome"], registry=registry)
        self.stage_seconds = Histogram(
            "seqpar_stage_seconds", "The stages of completed jobs.", ["stage"], registry=registry, buckets=_SECONDS
        )
        self.restarts = Counter("seqpar_rank_restarts", "Attempts to start the ranks again.", registry=registry)
        for outcome in ("completed", "failed", "cancelled"):
            self.jobs.labels(outcome)
