"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from vlm_pipeline.answers import Answer

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "vlm_requests", "Requests for the model; 499 is a client that left.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram("vlm_request_seconds", "From arrival to the end.", buckets=_SECONDS, registry=registry)
        self.running = Gauge("vlm_requests_running", "Requests that the model is working on.", registry=registry)
        self.queued = Gauge("vlm_requests_queued", "Requests that wait for the model.", registry=registry)
        self._tokens = Counter("vlm_tokens", "Tokens read and written.", ["kind"], registry=registry)
        self._images = Counter("vlm_images", "Images and pages shown to the model.", registry=registry)
        self._stages = Counter("vlm_stage_seconds", "Time spent in each stage.", ["stage"], registry=registry)

    def record(self, answer: Answer) -> None:
        self._tokens.labels("prompt").inc(answer.prompt_tokens)
        self._tokens.labels("cached").inc(answer.cached_tokens)
        self._tokens.labels("completion").inc(answer.completion_tokens)
        self._images.inc(len(answer.images))
        for stage, seconds in vars(answer.timings).items():
            self._stages.labels(stage).inc(seconds)
