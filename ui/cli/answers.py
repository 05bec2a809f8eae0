"""Prints answers."""

import json
import sys
from dataclasses import asdict
from typing import Annotated

import typer

from vlm_pipeline.answers import Answer, Stream
from vlm_pipeline.errors import as_flag, spell
from vlm_pipeline.ui.cli.console import say

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object with the answer and its figures.")]
HideStats = Annotated[bool, typer.Option("--hide-stats", help="Print no timings on stderr.")]

MAX_SHOWN = 12  # choices or fields
CUT_SHORT = {
    "length": "The answer was cut off. Raise --max-new-tokens or, if the context is full, --max-context-len.",
    "repetition": "The answer was stopped because it kept repeating itself. Try --repeat-penalty 1.1.",
}


def print_answer(stream: Stream, *, as_json: bool = False, hide_stats: bool = False) -> None:
    with stream:
        if not as_json:
            _print_as_written(stream)
        answer = stream.collect()
    if as_json:
        print(json.dumps(asdict(answer) | {"notes": [spell(n, as_flag) for n in answer.notes]}, ensure_ascii=False))
    for note in (*answer.notes, CUT_SHORT.get(answer.finish_reason)):
        if note:
            say(note)
    if not hide_stats:
        say(_statistics(answer))


def _print_as_written(stream: Stream) -> None:
    """Thoughts go to stderr, so that stdout holds the answer alone."""
    written = is_thinking = False
    try:
        for chunk in stream:
            print(chunk.thinking, end="", file=sys.stderr, flush=True)
            is_thinking = is_thinking or bool(chunk.thinking)
            if is_thinking and (chunk.text or chunk.answer):
                print(end="\n\n", file=sys.stderr, flush=True)
                is_thinking = False
            print(chunk.text, end="", flush=True)
            written = written or bool(chunk.text)
    finally:
        if written or stream.answer:
            print(flush=True)


def _statistics(answer: Answer) -> str:
    timings = answer.timings
    lines = [f"image {number}: {shown}" for number, shown in enumerate(answer.images, 1)]
    if answer.confidence is not None:
        lines.append(f"confidence {answer.confidence:.3f}{_each(answer.probabilities or answer.confidences)}")
    stages = [f"read {timings.read:.2f} s", f"encode {timings.encode:.2f} s"] if answer.images else []
    stages.append(f"prefill {timings.prefill:.2f} s ({answer.prompt_tokens} tokens)")
    # The first token comes with the prefill.
    rate = (
        f", {(answer.completion_tokens - 1) / timings.decode:.0f}/s"
        if timings.decode and answer.completion_tokens > 1
        else ""
    )
    stages.append(f"decode {timings.decode:.2f} s ({answer.completion_tokens} tokens{rate})")
    return "\n".join([*lines, " | ".join(stages)])


def _each(shares: dict[str, float]) -> str:
    shown = list(shares.items()) if len(shares) <= MAX_SHOWN else sorted(shares.items(), key=lambda each: -each[1])
    return f" ({', '.join(f'{name} {share:.3f}' for name, share in shown[:MAX_SHOWN])})" if shares else ""
