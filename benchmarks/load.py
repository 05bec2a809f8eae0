"""Load `vlm serve` on loopback: right answers, hang-ups, memory and throughput. Linux only.

    python -m benchmarks.load [--fresh-images] [-- flags of vlm serve]

Each client has the model transcribe a picture of a story about a word of its own. An answer is right if it has
that word and no other client's. This catches a swap, even in mid-answer, but allows the changes of wording that
rounding can make between batch sizes. Exits 1 if a check fails.
"""

import argparse
import asyncio
import base64
import io
import json
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
from PIL import Image, ImageDraw, ImageFont
from prometheus_client.parser import text_string_to_metric_families

from tests.ui.server.stories import STORY, WORDS, is_about

QUESTION = "Transcribe the text."
HANG_UP_EVERY = 10
MIN_SPEED_UP = 1.5
MAX_GROWTH = 0.05  # of peak memory, from the first half of the run to the second
START_SECONDS = 900  # a first use converts the model
PHASE_SECONDS = 900


@dataclass
class Result:
    word: str
    text: str
    tokens: int
    first_token: float
    seconds: float

    @property
    def is_right(self) -> bool:
        return is_about(self.word, self.text)


def poster(word: str, serial: int) -> str:
    """As a data URI. Another `serial` changes one pixel, so that no cache knows the image."""
    image = Image.new("RGB", (512, 512), "white")
    text = textwrap.fill(STORY.format(word), 34)
    ImageDraw.Draw(image).text((16, 24), text, "black", ImageFont.load_default(30), spacing=16)
    image.putpixel((0, 0), (255, 255 - serial // 256 % 256, 255 - serial % 256))
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


class Load:
    def __init__(self, http: httpx.AsyncClient, tokens: int, fresh_images: bool) -> None:
        self.http, self.tokens, self.fresh_images = http, tokens, fresh_images
        self.sent = 0

    async def ask(self, word: str, hang_up: bool = False) -> Result | None:
        self.sent += 1
        picture = {"url": poster(word, self.sent * self.fresh_images), "detail": "low"}
        content = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": QUESTION}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": self.tokens, "stream": True}
        started, result = time.perf_counter(), Result(word, "", 0, 0.0, 0.0)
        async with self.http.stream("POST", "/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                if hang_up:
                    return None
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    result.text += event["choices"][0]["delta"].get("content", "")
                    result.first_token = result.first_token or time.perf_counter() - started
                    result.tokens = event.get("timings", {}).get("predicted_n", 0)
        result.seconds = time.perf_counter() - started
        return result

    async def alone(self, words: tuple[str, ...]) -> tuple[list[Result], float]:
        started = time.perf_counter()
        results = [result for word in words if (result := await self.ask(word))]
        return results, time.perf_counter() - started

    async def together(self, words: tuple[str, ...], requests: int) -> tuple[list[Result], float, list[float]]:
        """The answers, the seconds they took, and the server's memory after each request."""
        numbers, results, memory = iter(range(1, requests + 1)), [], []

        async def client(word: str) -> None:
            for number in numbers:
                if result := await self.ask(word, hang_up=number % HANG_UP_EVERY == 0):
                    results.append(result)
                memory.append(await self.metric("process_resident_memory_bytes") / 2**20)

        started = time.perf_counter()
        await asyncio.gather(*map(client, words))
        return results, time.perf_counter() - started, memory

    async def metric(self, name: str, **labels: str) -> float:
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        samples = (sample for family in families for sample in family.samples if sample.name == name)
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    async def settles(self) -> bool:
        for _ in range(100):
            if not await self.metric("vlm_requests_running") + await self.metric("vlm_requests_queued"):
                return True
            await asyncio.sleep(0.1)
        return False


def report(title: str, results: list[Result], seconds: float) -> float:
    def median(name: str) -> float:
        return float(sorted(getattr(result, name) for result in results)[len(results) // 2])

    tokens = sum(result.tokens for result in results)
    print(
        f"{title}: {len(results)} answers of {tokens / len(results):.1f} tokens in {seconds:.1f} s, "
        f"{tokens / seconds:.1f} tokens/s; median {median('first_token'):.2f} s to the first token, "
        f"{median('seconds'):.2f} s to the last"
    )
    return tokens / seconds


async def measure(url: str, arguments: argparse.Namespace) -> bool:
    words = WORDS[: arguments.clients]
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        load = Load(http, arguments.tokens, arguments.fresh_images)
        await asyncio.wait_for(load.alone(words[:1] if arguments.fresh_images else words), PHASE_SECONDS)  # warm up
        alone, alone_seconds = await asyncio.wait_for(load.alone(words), PHASE_SECONDS)
        results, seconds, memory = await asyncio.wait_for(load.together(words, arguments.requests), PHASE_SECONDS)
        idle, left = await load.settles(), await load.metric("vlm_requests_total", status="499")
    baseline = report("1 client", alone, alone_seconds)
    speed_up = report(f"{len(words)} clients", results, seconds) / baseline
    same = sum(result.text == alone[words.index(result.word)].text for result in results)
    print(f"{same} of {len(results)} answers are word for word those given to one client")
    wrong = [result for result in (*alone, *results) if not result.is_right]
    for result in wrong:
        print(f"Wrong for {result.word}: {result.text!r}")
    early, late = max(memory[: len(memory) // 2]), max(memory[len(memory) // 2 :])
    hung_up = arguments.requests - len(results)
    checks = {
        f"{len(wrong)} wrong answers": not wrong,
        f"{left:.0f} of {hung_up} hang-ups cancelled; server {'idle' if idle else 'busy'}": idle and left == hung_up,
        f"peak memory {early:.0f} MiB in the first half, {late:.0f} in the second": late <= early * (1 + MAX_GROWTH),
        f"throughput {speed_up:.2f}x that of one client": speed_up >= MIN_SPEED_UP,
    }
    for text, passed in checks.items():
        print("pass" if passed else "FAIL", text)
    return all(checks.values())


@contextmanager
def serving(flags: list[str]) -> Iterator[str]:
    command = [sys.executable, "-m", "vlm_pipeline.ui.cli", "serve", *flags, "--host", "127.0.0.1", "--port", "0"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (found := re.search(r"Serving .* at (\S+) \(", said := Path(log.name).read_text())):
                if process.poll() is not None or time.monotonic() > deadline:
                    sys.exit(f"vlm serve did not start.\n{said}")
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--clients", type=int, default=len(WORDS), choices=range(2, len(WORDS) + 1), metavar="2..16")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--fresh-images", action="store_true", help="make every request encode and prefill its image")
    parser.add_argument("flags", nargs="*", default=["--model", "smolvlm-256m"], help="of vlm serve, after --")
    arguments = parser.parse_args()
    if arguments.requests < HANG_UP_EVERY:
        parser.error(f"--requests must be at least {HANG_UP_EVERY}, so that one hangs up")
    with serving(arguments.flags) as url:
        passed = asyncio.run(measure(url, arguments))
    sys.exit(not passed)


if __name__ == "__main__":
    main()
