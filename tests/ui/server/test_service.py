"""The queue, its limits, and clients that leave."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.scripted import ScriptedProcessor, echo, scripted_pipeline, texts_in
from tests.ui.server.serving import (
    CHAT,
    PATIENCE,
    RED,
    error_of,
    image,
    picture,
    question,
    running,
    text_of,
    wait_until,
)
from vlm_pipeline.errors import InputError
from vlm_pipeline.ui.server import app, lifecycle, service
from vlm_pipeline.ui.server.fitting import RequestImages
from vlm_pipeline.ui.server.settings import RequestDefaults

ENDLESS = 10**9


def endless_on_request(prompt, options):
    while texts_in(prompt)[:1] == ["endless"]:
        time.sleep(0.002)
        yield "more "
    yield from echo(prompt, options)


@pytest.fixture
def single(serve):
    """One answer at a time, as on RKLLM."""
    pipeline = scripted_pipeline(endless_on_request, batch_size=1, context_length=ENDLESS)
    return serve(pipeline, generation=RequestDefaults(max_new_tokens=ENDLESS), max_queue=1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/api/generate"])
def test_leaving_stops_a_running_answer(single, path, stream):
    body = question("endless") if path == CHAT else {"prompt": "endless"}
    with single.begin(body | {"stream": stream}, path):
        wait_until(lambda: single.pipeline.decoder.requests)
    assert text_of(single.chat("next")) == "next"
    assert single.metric("vlm_requests_total", route=path, status="499") == 1


def test_the_queue_is_bounded_and_leaving_it_frees_the_place(single):
    with single.begin(question("endless")):
        wait_until(lambda: single.metric("vlm_requests_running") == 1)
        with single.begin(question("queued", image(picture(RED)))):
            wait_until(lambda: single.metric("vlm_requests_queued") == 1)
            refused = single.chat("one too many")
            assert "full" in error_of(refused, 429)
            assert refused.headers["Retry-After"] == str(service.RETRY_SECONDS)
            assert single.get("/health").status_code == 200
        wait_until(lambda: single.metric("vlm_requests_total", status="499") == 1)
        assert single.metric("vlm_requests_queued") == 0
    assert text_of(single.chat("next")) == "next"
    pipeline = single.pipeline
    assert [texts_in(prompt) for prompt, _ in pipeline.decoder.requests] == [["endless"], ["next"]]
    assert pipeline.vision.encoder.calls == 0


def test_leaving_stops_the_reading_of_images(single):
    processor, seen, proceed = single.pipeline.vision.processor, [], threading.Event()
    processor.view = lambda *given: (seen.append(1), proceed.wait(PATIENCE), ScriptedProcessor().view(*given))[-1]
    with single.begin(question(*[image(picture(RED))] * 5)):
        wait_until(lambda: seen)
    wait_until(lambda: single.metric("vlm_requests_total", status="499") == 1)
    proceed.set()
    assert text_of(single.chat("next")) == "next"
    assert len(seen) == 1


def test_a_whole_batch_runs_at_once_while_images_are_opened_two_at_a_time(serve):
    count = 48  # more than any default thread pool holds
    together, readers = threading.Barrier(count), set()
    pipeline = scripted_pipeline(lambda *asked: (together.wait(PATIENCE), echo(*asked))[1], batch_size=count)
    server = serve(pipeline, max_queue=0)
    pipeline.vision.processor.view = lambda *given: (
        readers.add(threading.get_ident()) or ScriptedProcessor().view(*given)
    )
    with ThreadPoolExecutor(count) as pool:
        answers = list(pool.map(lambda n: text_of(server.chat(str(n), image(picture((n, 0, 0))))), range(count)))
    assert answers == [f"{n},0,0 {n}" for n in range(count)]
    assert len(readers) <= 2
    assert server.metric("vlm_images_total") == count
    assert server.metric("vlm_tokens_total", kind="completion") == 2 * count


def test_limits_on_the_body(server, monkeypatch):
    with server.begin({}, length=service.MAX_REQUEST_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)
    assert "commas" in error_of(server.chat("hi", padding=[0] * lifecycle.MAX_JSON_VALUES), 413)
    monkeypatch.setattr(service, "MAX_REQUEST_BYTES", 1 << 20)
    assert "1 MiB" in error_of(server.http.post(CHAT, content=iter([b" " * (1 << 19)] * 3)), 413)
    monkeypatch.setattr(lifecycle, "UPLOAD_SECONDS", 0.05)
    with server.begin({}, length=100) as connection:
        assert b" 408 " in connection.recv(100)


def test_requests_share_a_budget_of_bytes(server, monkeypatch):
    monkeypatch.setattr(service, "MAX_HELD_BYTES", 1 << 20)
    padding = "x" * 600_000
    with server.begin(padding, length=700_000):
        wait_until(lambda: server.service.held_bytes >= len(padding))
        assert "1 MiB" in error_of(server.chat("hi", padding=padding), 429)
        assert text_of(server.chat("small")) == "small"
    wait_until(lambda: server.service.held_bytes == 0)
    assert text_of(server.chat("hi", padding=padding)) == "hi"


def test_no_request_waits_for_the_garbage_collector(single, monkeypatch):
    """It counts objects, not bytes, so bodies caught in cycles could pile up."""

    def reworded(images, *_):
        try:
            raise ValueError("held by the frame that it holds")
        except ValueError as error:
            cause = error
            raise InputError(str(cause)) from None

    with ExitStack() as stack:
        gc.collect()
        gc.disable()
        stack.callback(gc.enable)
        for stream in (False, True):
            with single.begin(question("endless", stream=stream)):
                wait_until(lambda: single.metric("vlm_requests_running") == 1)
            wait_until(lambda: single.metric("vlm_requests_running") == 0)
            assert single.chat(image(picture(RED)), stream=stream).status_code == 200
        error_of(single.chat(image(b"damaged")))
        error_of(single.chat("hi", n="two"))
        error_of(single.chat("hi", seed="two"))
        monkeypatch.setattr(RequestImages, "fit", reworded)
        error_of(single.chat("hi"))
        wait_until(lambda: not any(type(each) is service.AdmittedRequest for each in gc.get_objects()))


def test_shutting_down_ends_an_answer_that_takes_too_long(monkeypatch):
    monkeypatch.setattr(app, "SHUTDOWN_SECONDS", 0.05)
    pipeline = scripted_pipeline(endless_on_request, context_length=ENDLESS)
    with running(pipeline) as server:
        connection = server.begin(question("endless", max_tokens=ENDLESS))
        wait_until(lambda: pipeline.decoder.requests)
    with connection:
        assert b" 503 " in connection.recv(100)


def test_shutting_down_ends_a_stream_with_an_error_object(monkeypatch):
    monkeypatch.setattr(app, "SHUTDOWN_SECONDS", 0.05)
    with running(scripted_pipeline(endless_on_request, context_length=ENDLESS)) as server:
        connection = server.begin(question("endless", max_tokens=ENDLESS, stream=True))
        received = connection.recv(100)
    with connection, connection.makefile("rb") as rest:
        received += rest.read()
    assert b'"code": "shutting_down"' in received and received.endswith(b"0\r\n\r\n")


def test_stalled_uploads_take_nobodys_place(single):
    with ExitStack() as stack:
        for _ in range(80):
            stack.enter_context(single.begin("x", length=1000))
        wait_until(lambda: single.service.held_bytes == 80 * len('"x"'))
        assert text_of(single.chat("hi")) == "hi"
