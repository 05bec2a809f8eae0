import json
from dataclasses import replace

import pytest

from tests.scripted import scripted_pipeline
from vlm_pipeline.answers import Timings
from vlm_pipeline.diagnostics.bench import Bench


def test_figures_follow_from_the_answers_timings():
    pipeline = scripted_pipeline(lambda *_: ["x"] * 99, batch_size=1)
    respond, seconds = pipeline.respond, iter([9, 9, 1, 2, 4, 1, 2, 4])

    def timed(stream):
        *chunks, last = stream
        timings = Timings(read=0.25, encode=0.5, prefill=(taken := next(seconds)), decode=10 * taken)
        yield from (*chunks, replace(last, answer=replace(last.answer, timings=timings, cached_tokens=8)))

    pipeline.respond = lambda *arguments: respond(*arguments).through(timed)
    _, first, whole, prefill, decode = Bench(pipeline, repeats=3).run()
    assert (first.median, whole.median) == (2.75, 22.75)
    assert (prefill.name, prefill.least, prefill.median, prefill.most) == ("Prefill 32 tokens", 6, 12, 24)
    assert (decode.least, decode.median, decode.most) == (31 / 40, 31 / 20, 31 / 10)


@pytest.mark.full
def test_the_command_reports_each_stage_of_a_real_model(run_vlm, vlm_home):
    result = run_vlm("bench", "--model", "smolvlm-256m", "--repeats", 1, "--batch-size", 2, "--json")
    figures = json.loads(result.stdout)
    assert [each["name"].split()[0] for each in figures] == ["Encode", "First", "Answer", "Prefill", "Decode", "2"]
    assert figures[2]["name"] == "Answer of 32 tokens"
    assert figures[0].keys() == {"name", "unit", "median", "least", "most"}
