"""Commands as a new user runs them: without root, without this machine's variables, and with cold caches.

    python -m tests.new_user MODEL COMMAND...

runs a command in a fresh clone, with that model on a loopback hub, and checks that its weights were fetched once.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.loopback_hub import serving_hub

ROOT = Path(__file__).parents[1]
IS_ROOT = os.name == "posix" and os.geteuid() == 0
NOBODY = 65534


def start_as_new_user(hub, home, *args, **settings):
    """Start vlm. Root's Python may be hidden from other users, so root stays root and gives up its privileges."""
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if IS_ROOT else []
    command = [*unprivileged, sys.executable, "-m", "vlm_pipeline.ui.cli", *map(str, args)]
    # Each new store would otherwise generate the machine code.
    env = hub.environment(home) | {"VLM_KERNELS": "portable"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, encoding="utf-8", **pipes, **settings)


def run_as_new_user(hub, home, *args, **settings):
    with start_as_new_user(hub, home, *args, **settings) as process:
        output = process.communicate()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def main(model, *command):
    from vlm_pipeline.models.catalogue import ALIASES
    from vlm_pipeline.models.store.hub import CHECKPOINT_FILES, Repository
    from vlm_pipeline.runtime.progress import silent

    checkpoint = Repository(ALIASES[model]).download(CHECKPOINT_FILES, silent)
    with serving_hub() as hub, tempfile.TemporaryDirectory() as home:
        hub.publish(ALIASES[model], checkpoint, checkpoint.name)
        clone = Path(home, "vlm")
        subprocess.run(["git", "clone", "--quiet", "--no-hardlinks", ROOT, clone], check=True)
        # Only what pip needs to reach its packages is kept.
        env = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
        env |= {"HOME": home, "HF_ENDPOINT": hub.url, "PATH": os.environ["PATH"]}
        user = {}
        if IS_ROOT:
            for path in (Path(home), *Path(home).rglob("*")):
                os.chown(path, NOBODY, NOBODY, follow_symlinks=False)
            user = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
            env["PATH"] = "/usr/local/bin:/usr/bin:/bin"
        subprocess.run(command, cwd=clone, env=env, check=True, **user)
    if hub.transfers != ["model.safetensors"]:
        sys.exit(f"The weights should have been fetched once, and these were: {hub.transfers}")


if __name__ == "__main__":
    main(*sys.argv[1:])
