"""Publishers' own chat templates beside transformers: python -m benchmarks.published FOLDER

Each folder in FOLDER holds a checkpoint's small files. No weights or vocabularies are needed.
"""

import argparse
import json
import sys
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from benchmarks.report import table
from tests.decoders.gguf.vocabularies import byte_level, small_tokenizer
from vlm_pipeline.decoders.gguf.text.prompt import PromptBuilder
from vlm_pipeline.messages import Message, ToolCall

TOOL = {"type": "function", "function": {"name": "dim", "parameters": {"type": "object"}}}
CALL = {"name": "dim", "arguments": {"level": 3}}
USER = {"role": "user", "content": "Hi"}
# Our messages, and the same for transformers.
CASES = {
    "question": ([Message("user", ("Hi",))], [USER]),
    "two system messages": (
        [Message("system", ("A",)), Message("system", ("B",)), Message("user", ("Hi",))],
        [{"role": "system", "content": "A\n\nB"}, USER],
    ),
    "tools": (
        [Message("user", ("Hi",)), Message("assistant", (), (ToolCall(**CALL),)), Message("tool", ("1",), (), (TOOL,))],
        [
            USER,
            {"role": "assistant", "content": "", "tool_calls": [{"function": CALL}]},
            {"role": "tool", "content": "1"},
        ],
    ),
}


def template_in(folder):
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    file = next(path for name in ("chat_template", "tokenizer_config") if (path := folder / f"{name}.json").exists())
    return json.loads(file.read_bytes())["chat_template"]


def compare(folder):
    builder = PromptBuilder(byte_level(template := template_in(folder)), small_tokenizer())
    for name, (ours, theirs) in CASES.items():
        if name == "tools" and not builder.tool_format:
            yield "none in its template"
            continue
        tokens = builder.tokenize(ours, enable_thinking=False)
        settings = {
            "tools": [TOOL] if name == "tools" else None,
            "add_generation_prompt": True,
            "enable_thinking": False,
        }
        (expected,), _ = render_jinja_template([theirs], chat_template=template, **settings)
        yield "same" if b"".join(map(small_tokenizer().piece, tokens)).decode() == expected else "DIFFERS"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    rows = [(each.name, *compare(each)) for each in sorted(parser.parse_args().folder.iterdir()) if each.is_dir()]
    print(table(["Checkpoint", *CASES], rows))
    sys.exit(any("DIFFERS" in row for row in rows))


if __name__ == "__main__":
    main()
