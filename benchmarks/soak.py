"""Mixed requests, cancellations and cut connections against `vlm serve`: python -m benchmarks.soak [--rounds N]

Every finished answer must equal the same request's answer alone.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.report import machine, resident_megabytes, table
from tests.ui.server.serving import CHAT, b64, image, question, vlm_serve
from vlm_pipeline.samples import SAMPLES

AT_ONCE = 40


def requests():
    """A route, a body, and where the reply has its text."""
    for name in ("chelsea.png", "coffee.png", "rocket.jpg", "astronaut.png"):
        data = (SAMPLES / name).read_bytes()
        seen, chat = image(data, detail="low"), ("choices", 0, "message", "content")
        yield CHAT, question(seen, "Describe this image.", max_tokens=16), chat
        yield CHAT, question(seen, "What is this?", guided_choice=["cat", "coffee", "rocket", "woman"]), chat
        yield CHAT, question(seen, "Look.", guided_json={"properties": {"colour": {"type": "string"}}}), chat
        yield CHAT, question(seen, "What is this?", beams=3, max_tokens=8), chat
        asked = {"prompt": "What colour is it?", "images": [b64(data)], "stream": False, "options": {"num_predict": 8}}
        yield "/api/generate", asked, ("response",)
        yield "/v1/responses", {"input": f"Say {name}.", "max_output_tokens": 12}, ("output", 0, "content", 0, "text")
        yield "/v1/completions", {"prompt": f"The file {name} is", "max_tokens": 12}, ("choices", 0, "text")


def ask(server, path, body, place):
    reply = server.post(path, body).raise_for_status().json()
    for key in place:
        reply = reply[key]
    return reply


def attempt(server, request, expected, fate, pause):
    path, body, _ = request
    if fate == "finished":
        return "right" if ask(server, *request) == expected else "wrong"
    with server.begin(body | {"stream": True}, path, 2 * len(json.dumps(body)) if fate == "cut upload" else None):
        time.sleep(pause)
    return fate


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="smolvlm-256m")
    parser.add_argument("--rounds", type=int, default=12, help=f"of {AT_ONCE} requests at once")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, kinds, counts, memory = random.Random(arguments.seed), list(requests()), Counter(), []
    with ThreadPoolExecutor(AT_ONCE + 1) as pool, vlm_serve("--model", arguments.model) as server:
        pool.submit(server.process.stderr.read)  # or its log would fill the pipe
        alone = [ask(server, *each) for each in kinds]
        for _ in range(arguments.rounds):
            fates = rng.choices(["finished", "cancelled", "cut upload"], [7, 2, 1], k=AT_ONCE)
            drawn = [(rng.randrange(len(kinds)), fate, rng.random()) for fate in fates]
            jobs = [pool.submit(attempt, server, kinds[at], alone[at], fate, pause) for at, fate, pause in drawn]
            counts.update(job.result() for job in jobs)
            memory.append(round(resident_megabytes(server.process.pid)))
    print(machine(), table(list(counts), [list(counts.values())]), f"Resident MB after each round: {memory}", sep="\n")
    sys.exit(counts["wrong"] > 0)


if __name__ == "__main__":
    main()
