"""`vlm generate`, `vlm tokenize` and `vlm inspect`."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from vlm_pipeline.errors import InputError, as_flag
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.model import ENCODER_OPTIONS, ModelOptions
from vlm_pipeline.runtime.progress import terminal_progress
from vlm_pipeline.ui.cli.answers import HideStats, JsonFlag, print_answer
from vlm_pipeline.ui.cli.arguments import ModelArgument, ModelFlag, PromptFile, PromptFlag, one_model, one_prompt

Text = Annotated[str | None, typer.Argument(help="The prompt.")]


def generate(
    model: ModelOptions,
    generation: GenerationOptions,
    text: Text = None,
    prompt: PromptFlag = None,
    prompt_file: PromptFile = None,
    token_ids: Annotated[str | None, typer.Option(help="Token ids, as 1,2,3 or a JSON list.")] = None,
    embeddings: Annotated[Path | None, typer.Option(help="A .npy file of (tokens, width) floats.")] = None,
    mode: Annotated[Literal["generate", "hidden", "logits"], typer.Option(help="What comes out.")] = "generate",
    output_file: Annotated[
        Path | None, typer.Option("--output-file", "-o", help="Save hidden states or logits as .npy, not as JSON.")
    ] = None,
    as_json: JsonFlag = False,
    hide_stats: HideStats = False,
) -> None:
    """Continue a raw prompt, or give its hidden states or logits. No chat template is applied."""
    from vlm_pipeline.conversation import with_parsed
    from vlm_pipeline.messages import RawPrompt
    from vlm_pipeline.pool import Models
    from vlm_pipeline.tasks.ask import stream_answer
    from vlm_pipeline.ui.cli.arrays import check_array_target, load_array, write_array

    written = one_prompt(text, prompt, file=prompt_file)
    given = [
        written,
        None if token_ids is None else _parse_ids(token_ids),
        load_array(embeddings) if embeddings else None,
    ]
    contents = [each for each in given if each is not None]
    if len(contents) != 1:
        raise InputError("Give exactly one of --prompt, --prompt-file, --token-ids and --embeddings.")
    if mode == "generate" and output_file:
        raise InputError("--output-file saves hidden states or logits. Add --mode, or redirect stdout.")
    if output_file:
        check_array_target(output_file)
    if mode != "generate" and (unused := next(iter(generation.changed()), None)):
        raise InputError(f"{as_flag(unused)} has no effect with --mode {mode}. Drop it.")
    with Models(model) as models:
        if mode == "generate":
            stream = stream_answer(models, RawPrompt(contents[0]), generation)
            if generation.schema is not None:
                stream = stream.through(partial(with_parsed, generation.schema))
            print_answer(stream, as_json=as_json, hide_stats=hide_stats)
        else:
            write_array(models.pipeline.decoder.forward(RawPrompt(contents[0]), mode), output_file)


def tokenize(
    text: Text = None, prompt: PromptFlag = None, prompt_file: PromptFile = None, model: ModelFlag = None
) -> None:
    """Print a text's token ids as a JSON list. No special token is added."""
    from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
    from vlm_pipeline.gguf_format.reader import GgufFile
    from vlm_pipeline.models.loading import locate

    if (written := one_prompt(text, prompt, file=prompt_file)) is None:
        raise InputError('There is nothing to tokenize. Try: vlm tokenize "some text"')
    options = _gguf_only(ModelOptions(model=one_model(None, model)), "tokenize")
    with terminal_progress() as progress:
        file = GgufFile(locate(options, progress).decoder)
    print(json.dumps(Tokenizer(file.metadata).encode(written, special=True)))


def inspect(
    model: ModelOptions,
    name: ModelArgument = None,
    dot: Annotated[bool, typer.Option("--dot", help="Print the decoder's graph for Graphviz.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Describe a GGUF decoder's shape, types, placement and memory."""
    from vlm_pipeline.decoders.gguf.inspection import describe, to_dot
    from vlm_pipeline.models.loading import load_engine

    if dot and as_json:
        raise InputError("--dot and --json are two forms of output. Give one.")
    model = replace(model, model=one_model(name, model.model))
    options = _gguf_only(model, "inspect")
    if unused := model.changed().keys() & {"vision_encoder", *ENCODER_OPTIONS, *model.rockchip.changed()}:
        raise InputError(
            f"{as_flag(min(unused))} has no effect on a GGUF decoder, which is what is inspected. Drop it."
        )
    with terminal_progress() as progress:
        engine = load_engine(options, progress)
    if dot:
        print(to_dot(engine))
    elif as_json:
        print(json.dumps(describe(engine), ensure_ascii=False))
    else:
        for key, value in describe(engine).items():
            print(f"{key.removesuffix('_bytes').replace('_', ' '):24} {_shown(key, value)}")


def _shown(key: str, value: object) -> str:
    if isinstance(value, int) and key.endswith("_bytes"):
        return f"{value / 2**20:.1f} MiB" if value >= 2**20 else f"{value / 2**10:.0f} KiB"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _gguf_only(options: ModelOptions, command: str) -> ModelOptions:
    """The options with a saved combination filled in."""
    from vlm_pipeline.models.resolver import resolve
    from vlm_pipeline.models.store.combinations import apply_saved

    options = apply_saved(options)
    if resolve(options.model).kind == "rkllm":
        raise InputError(
            f"`vlm {command}` works on GGUF models, and {options.model} is an RKLLM model, whose contents only "
            "Rockchip's runtime can read. Name the checkpoint that it was converted from, or a GGUF file of it."
        )
    return options


def _parse_ids(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(each) for each in re.split(r"[,\s]+", text.strip("[] \n")))
    except ValueError:
        raise InputError(f"--token-ids cannot be {text!r:.80}. Give whole numbers, as in 1,2,3.") from None
