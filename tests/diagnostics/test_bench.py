import json


def test_bench_reports_each_stage(run_vlm, vlm_home):
    result = run_vlm("bench", "--model", "smolvlm-256m", "--repeats", 1, "--batch-size", 2, "--json")
    figures = json.loads(result.stdout)
    assert [each["name"].split()[0] for each in figures] == ["Encode", "First", "Answer", "Prefill", "Decode", "2"]
    assert figures[2]["name"] == "Answer of 32 tokens"
    assert 0 < figures[0]["median"] < figures[1]["median"] < figures[2]["median"]
