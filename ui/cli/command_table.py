"""What `--help` says of each command. A new command needs a row here; tests/ui/cli/test_help.py checks it."""

from dataclasses import dataclass
from typing import Literal

Section = Literal["Everyday", "Serving", "Models", "Advanced"]


@dataclass(frozen=True)
class CommandHelp:
    module: str  # in `commands/`
    section: Section
    summary: str  # its line in `vlm --help`
    examples: tuple[str, str]
    everyday_flags: str  # in the order in which they are shown; `--help-all` shows the rest


ROOT_EXAMPLES = ('vlm ask photo.jpg "What is this?"', "vlm read scan.pdf")

COMMANDS = {
    "ask": CommandHelp(
        "ask",
        "Everyday",
        "Answer a question about images, a document or a video",
        ('vlm ask photo.jpg "What is this?"', 'vlm ask receipt.png --schema "shop, total float"'),
        "--image --schema --choices --pages --video --system --json --model --detail --max-new-tokens --temperature",
    ),
    "chat": CommandHelp(
        "ask",
        "Everyday",
        "Talk about images in the terminal",
        ("vlm chat", "vlm chat --image photo.jpg"),
        "--image --system --pages --model --detail --max-new-tokens --temperature --hide-stats",
    ),
    "caption": CommandHelp(
        "batch",
        "Everyday",
        "Caption and tag files and folders",
        ("vlm caption photos -o captions.csv", "vlm caption photos --keywords builtin --xmp"),
        "--output-file --sidecar --xmp --style --max-words --prompt --prefix --keywords --every --overwrite --model"
        " --detail",
    ),
    "extract": CommandHelp(
        "extract",
        "Everyday",
        "Put the fields of receipts, invoices and forms in a table",
        (
            "vlm extract receipts --schema receipt -o receipts.xlsx",
            'vlm extract cards --schema "name, email?, phone?" -o cards.csv',
        ),
        "--schema --output-file --date-order --pages --overwrite --model --threads",
    ),
    "read": CommandHelp(
        "read",
        "Everyday",
        "Turn scans and PDFs into Markdown",
        ("vlm read scan.pdf", "vlm read scans --output-dir text --format html"),
        "--output-dir --format --pages --text-layer --overwrite --model --threads",
    ),
    "index": CommandHelp(
        "search",
        "Everyday",
        "Make a folder of photos searchable",
        ("vlm index ~/Pictures", "vlm index photos --captions captions.jsonl --index photos.sqlite"),
        "--index --captions --videos --prune --threads",
    ),
    "search": CommandHelp(
        "search",
        "Everyday",
        "Find indexed photos by words, or by another photo",
        ('vlm search "a dog on a beach"', "vlm search --like photo.jpg --limit 5"),
        "--like --index --limit --json",
    ),
    "ui": CommandHelp(
        "serve",
        "Serving",
        "Do all of this in a web page",
        ("vlm ui", "vlm ui --host 0.0.0.0 --auth name:password"),
        "--host --port --auth --index --model --threads --device",
    ),
    "serve": CommandHelp(
        "serve",
        "Serving",
        "Serve all of this to OpenAI's and Ollama's clients",
        ("vlm serve", "vlm serve --host 0.0.0.0 --api-key SECRET"),
        "--host --port --api-key --allow-remote-images --allow-origin --index --model --memory-limit "
        "--max-context-len --threads --device",
    ),
    "mcp": CommandHelp(
        "mcp",
        "Serving",
        "Give an agent these tools, over the Model Context Protocol",
        ("vlm mcp ~/Documents ~/Pictures", "vlm mcp scans --model smolvlm-256m"),
        "--index --model --memory-limit --threads --device",
    ),
    "pull": CommandHelp(
        "store",
        "Models",
        "Download a model, and make it ready for use offline",
        ("vlm pull", "vlm pull smolvlm-256m --quant q4_0"),
        "--quant --precision --from",
    ),
    "list": CommandHelp(
        "store",
        "Models",
        "List the stored models, or those that can be pulled",
        ("vlm list", "vlm list --available"),
        "--available",
    ),
    "rm": CommandHelp(
        "store",
        "Models",
        "Remove a stored model",
        ("vlm rm smolvlm-256m", "vlm rm smolvlm-256m --quant q4_0"),
        "--quant",
    ),
    "save": CommandHelp(
        "store",
        "Models",
        "Give a model and its loading flags a name",
        (
            "vlm save small --model smolvlm-256m --quant q4_0",
            "vlm save board -m qwen.rkllm --vision-encoder qwen.rknn --family qwen3-vl",
        ),
        "--model --quant --vision-encoder --family --max-context-len --lora --force",
    ),
    "doctor": CommandHelp(
        "diagnostics",
        "Models",
        "Check this machine, and say how to fix what is wrong",
        ("vlm doctor", "vlm doctor --self-test --model qwen.rkllm"),
        "--self-test --model --vision-encoder --family",
    ),
    "batch": CommandHelp(
        "batch",
        "Advanced",
        "Answer each record of a JSONL or CSV file",
        ("vlm batch --input-file in.jsonl -o out.jsonl", "vlm batch --input-file in.csv --input-key question"),
        "--input-file --output-file --input-key --image-key --schema --overwrite --model --max-new-tokens --runner",
    ),
    "bench": CommandHelp(
        "diagnostics",
        "Advanced",
        "Measure a model on this machine",
        ("vlm bench", "vlm bench --model smolvlm-256m --threads 4 --json"),
        "--repeats --json --model --quant --threads --device",
    ),
    "generate": CommandHelp(
        "low_level",
        "Advanced",
        "Continue a raw prompt, or give hidden states or logits",
        ('vlm generate "Once upon a time"', "vlm generate --token-ids 1,2,3 --mode logits -o logits.npy"),
        "--prompt-file --token-ids --embeddings --mode --output-file --json --model --max-new-tokens --temperature",
    ),
    "tokenize": CommandHelp(
        "low_level",
        "Advanced",
        "Print a text's token ids",
        ('vlm tokenize "Hello there"', "vlm tokenize --prompt-file prompt.txt --model smolvlm-256m"),
        "--prompt-file --model",
    ),
    "embed": CommandHelp(
        "encoder",
        "Advanced",
        "Save the vision encoder's output for images",
        ("vlm embed --image photo.jpg -o rows.npy", "vlm embed --image a.jpg --image b.jpg --detail low -o rows.npy"),
        "--image --output-file --model --vision-encoder --detail",
    ),
    "inspect": CommandHelp(
        "low_level",
        "Advanced",
        "Describe a GGUF decoder",
        ("vlm inspect smolvlm-256m", "vlm inspect model.gguf --json"),
        "--json --dot --quant --max-context-len --device",
    ),
    "export": CommandHelp(
        "encoder",
        "Advanced",
        "Write a vision encoder as ONNX",
        ("vlm export --encoder encoder.onnx", "vlm export smolvlm-256m --encoder encoder.onnx"),
        "--encoder --vision-encoder",
    ),
}
