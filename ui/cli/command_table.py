"""Every command, and what its `--help` shows beside its docstring, whose first sentence is its line in `vlm --help`."""

from dataclasses import dataclass
from typing import Literal

Section = Literal["Everyday", "Serving", "Models", "Advanced"]


@dataclass(frozen=True)
class Command:
    function: str  # as module:name, in `commands/`
    section: Section
    examples: tuple[str, str]
    everyday_flags: str  # in the order in which they are shown; `--help-all` shows the rest


ROOT_EXAMPLES = ('vlm ask photo.jpg "What is this?"', "vlm read scan.pdf")

COMMANDS = {
    "ask": Command(
        "ask:ask",
        "Everyday",
        ('vlm ask photo.jpg "What is this?"', 'vlm ask receipt.png --schema "shop, total float"'),
        "--image --schema --choices --pages --video --system --json --model --detail --max-new-tokens --temperature",
    ),
    "chat": Command(
        "ask:chat",
        "Everyday",
        ("vlm chat", "vlm chat --image photo.jpg"),
        "--image --system --pages --model --detail --max-new-tokens --temperature --hide-stats",
    ),
    "caption": Command(
        "batch:caption",
        "Everyday",
        ("vlm caption photos -o captions.csv", "vlm caption photos --keywords builtin --xmp"),
        "--output-file --sidecar --xmp --style --max-words --prompt --prefix --keywords --every --overwrite --model"
        " --detail",
    ),
    "extract": Command(
        "extract:extract",
        "Everyday",
        (
            "vlm extract receipts --schema receipt -o receipts.xlsx",
            'vlm extract cards --schema "name, email?, phone?" -o cards.csv',
        ),
        "--schema --output-file --date-order --pages --overwrite --model --threads",
    ),
    "read": Command(
        "read:read",
        "Everyday",
        ("vlm read scan.pdf", "vlm read scans --output-dir text --format html"),
        "--output-dir --format --pages --text-layer --overwrite --model --threads",
    ),
    "index": Command(
        "search:index",
        "Everyday",
        ("vlm index ~/Pictures", "vlm index photos --captions captions.jsonl --index photos.sqlite"),
        "--index --captions --videos --prune --threads",
    ),
    "search": Command(
        "search:search",
        "Everyday",
        ('vlm search "a dog on a beach"', "vlm search --like photo.jpg --limit 5"),
        "--like --index --limit --json",
    ),
    "ui": Command(
        "serve:ui",
        "Serving",
        ("vlm ui", "vlm ui --host 0.0.0.0 --auth name:password"),
        "--host --port --auth --index --model --threads --device",
    ),
    "serve": Command(
        "serve:serve",
        "Serving",
        ("vlm serve", "vlm serve --host 0.0.0.0 --api-key SECRET"),
        "--host --port --api-key --allow-remote-images --allow-origin --index --model --memory-limit "
        "--max-context-len --threads --device",
    ),
    "mcp": Command(
        "mcp:mcp",
        "Serving",
        ("vlm mcp ~/Documents ~/Pictures", "vlm mcp scans --model smolvlm-256m"),
        "--index --model --memory-limit --threads --device",
    ),
    "pull": Command(
        "store:pull",
        "Models",
        ("vlm pull", "vlm pull smolvlm-256m --quant q4_0"),
        "--quant --precision --from",
    ),
    "list": Command(
        "store:list_models",
        "Models",
        ("vlm list", "vlm list --available"),
        "--available",
    ),
    "rm": Command(
        "store:rm",
        "Models",
        ("vlm rm smolvlm-256m", "vlm rm smolvlm-256m --quant q4_0"),
        "--quant",
    ),
    "save": Command(
        "store:save",
        "Models",
        (
            "vlm save small --model smolvlm-256m --quant q4_0",
            "vlm save board -m qwen.rkllm --vision-encoder qwen.rknn --family qwen3-vl",
        ),
        "--model --quant --vision-encoder --family --max-context-len --lora --force",
    ),
    "doctor": Command(
        "diagnostics:doctor",
        "Models",
        ("vlm doctor", "vlm doctor --self-test --model qwen.rkllm"),
        "--self-test --model --vision-encoder --family",
    ),
    "batch": Command(
        "batch:batch",
        "Advanced",
        ("vlm batch --input-file in.jsonl -o out.jsonl", "vlm batch --input-file in.csv --input-key question"),
        "--input-file --output-file --input-key --image-key --schema --overwrite --model --max-new-tokens --runner",
    ),
    "bench": Command(
        "diagnostics:bench",
        "Advanced",
        ("vlm bench", "vlm bench --model smolvlm-256m --threads 4 --json"),
        "--repeats --json --model --quant --threads --device",
    ),
    "generate": Command(
        "low_level:generate",
        "Advanced",
        ('vlm generate "Once upon a time"', "vlm generate --token-ids 1,2,3 --mode logits -o logits.npy"),
        "--prompt-file --token-ids --embeddings --mode --output-file --json --model --max-new-tokens --temperature",
    ),
    "tokenize": Command(
        "low_level:tokenize",
        "Advanced",
        ('vlm tokenize "Hello there"', "vlm tokenize --prompt-file prompt.txt --model smolvlm-256m"),
        "--prompt-file --model",
    ),
    "embed": Command(
        "encoder:embed",
        "Advanced",
        ("vlm embed --image photo.jpg -o rows.npy", "vlm embed --image a.jpg --image b.jpg --detail low -o rows.npy"),
        "--image --output-file --model --vision-encoder --detail",
    ),
    "inspect": Command(
        "low_level:inspect",
        "Advanced",
        ("vlm inspect smolvlm-256m", "vlm inspect model.gguf --json"),
        "--json --dot --quant --max-context-len --device",
    ),
    "export": Command(
        "encoder:export",
        "Advanced",
        ("vlm export --encoder encoder.onnx", "vlm export smolvlm-256m --encoder encoder.onnx"),
        "--encoder --vision-encoder",
    ),
}
