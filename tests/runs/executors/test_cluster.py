import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.runs.commands import has_rows, read_rows, write_records
from tests.tasks.read import pages
from vlm_pipeline.errors import InputError
from vlm_pipeline.options.model import ModelOptions
from vlm_pipeline.runs.executors.ray_data import Pool, plan_pool
from vlm_pipeline.runs.executors.ray_session import on_loopback

MODEL = ("--model", "smolvlm-256m", "--detail", "low")
CPU_NODES = [{}, {"CPU": 8.0}, {"CPU": 17.0}]
GPU_NODES = [{"CPU": 4.0}, {"CPU": 8.0, "GPU": 4.0}]


@pytest.mark.parametrize(
    ("nodes", "options", "most", "pool"),
    [
        (CPU_NODES, {}, None, Pool(3, 8, 0)),
        (CPU_NODES, {"threads": 4}, None, Pool(6, 4, 0)),
        (GPU_NODES, {}, None, Pool(4, 0, 1)),
        (GPU_NODES, {}, 2, Pool(2, 0, 1)),
        (GPU_NODES, {"device": "cpu"}, 9, Pool(3, 4, 0)),
    ],
)
def test_the_pool_fits_the_cluster(nodes, options, most, pool):
    assert plan_pool(nodes, ModelOptions.of(options), most) == pool


@pytest.mark.parametrize(("options", "cause"), [({"device": "cuda"}, "no GPU"), ({"threads": 18}, "Lower `threads`")])
def test_a_pool_that_could_never_start_is_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        plan_pool(CPU_NODES, ModelOptions.of(options), None)


@pytest.fixture
def ray_environment(vlm_home, monkeypatch):
    """Ray's sockets need a short path."""
    folder = Path(tempfile.mkdtemp(prefix="ray"))
    monkeypatch.setenv("RAY_TMPDIR", str(folder))
    monkeypatch.setenv("RAY_AUTH_MODE", "disabled")
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def cluster(ray_environment):
    """A head and one more node, with a CPU each."""
    with patch.dict(os.environ), on_loopback():
        from ray.cluster_utils import Cluster

        nodes = Cluster(enable_token_auth=False)
        try:
            for _ in range(2):
                nodes.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
            yield nodes
        finally:
            nodes.shutdown()


@pytest.mark.full
def test_a_local_ray_resumes_a_local_run_and_gives_its_rows(run_vlm, ray_environment, samples, tmp_path):
    (tmp_path / "bad.png").touch()
    output = tmp_path / "out.jsonl"
    arguments = ("caption", samples / "coffee.png", samples / "chelsea.png", tmp_path / "bad.png", "-o", output, *MODEL)
    run_vlm(*arguments, "--batch-size", 1)
    local = output.read_bytes()
    output.write_bytes(local[: local.index(b"\n") + 9])
    done = run_vlm(*arguments, "--batch-size", 1, "--runner", "ray")
    assert "1 done" in done.stderr and "1 already done, 1 failed" in done.stderr
    assert output.read_bytes() == local and not done.stdout
    session = ray_environment / "ray" / "session_latest"
    assert "127.0.0.1" in (session / "logs" / "raylet.out").read_text()
    assert not (session / "logs" / "dashboard.log").exists()


@pytest.mark.full
def test_pages_are_read_on_ray(run_vlm, ray_environment, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pages.pdf(*(pages.text(f"Page {word}.", 200) for word in ("one", "two"))))
    done = run_vlm("read", tmp_path / "a.pdf", "--model", "smolvlm-256m", "--runner", "ray")
    assert (done.returncode, done.stdout) == (0, "Page one.\n\nPage two.\n"), done.stderr


@pytest.mark.full
def test_no_row_is_lost_when_a_node_is_killed(cluster, start, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    write_records(source, [{"id": number, "query": f"{number}, {number + 1}, {number + 2},"} for number in range(150)])
    arguments = ["batch", "--input-file", source, "-o", output, *MODEL, "--raw", "--output-max-tokens", 12]
    arguments += ["--batch-size", 2, "--runner", "ray", "--ray-address", cluster.address]
    run = start([sys.executable, "-m", "vlm_pipeline.ui.cli", *arguments], has_rows(output, 12))
    cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)
    remarks = run.communicate(timeout=600)[1].decode()
    assert run.returncode == 0, remarks
    assert "Replicas on Ray: 2" in remarks and "worker was lost" in remarks
    rows = read_rows(output)
    assert [row["id"] for row in rows] == list(range(150)) and all(row["output"] for row in rows)


@pytest.mark.full
def test_a_worker_that_lacks_the_model_says_so(cluster, run_vlm, tmp_path):
    (model := tmp_path / "damaged.gguf").write_bytes(b"GGUF")
    write_records(tmp_path / "in.jsonl", [{"query": "x"}])
    done = run_vlm(
        "batch",
        "--input-file",
        tmp_path / "in.jsonl",
        "--model",
        model,
        "--runner",
        "ray",
        "--ray-address",
        cluster.address,
    )
    assert done.returncode == 2 and "A Ray worker cannot load the model" in done.stderr
