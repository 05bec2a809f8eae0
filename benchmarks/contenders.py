"""vlm and its peers behind one interface. Each imports its own libraries, so none pays for another's.

Run as a module, it answers one question and exits: python -m benchmarks.contenders NAME SETTINGS IMAGE QUESTION
"""

import ctypes
import json
import sys
from pathlib import Path
from unittest.mock import patch

CHECKPOINT = "HuggingFaceTB/SmolVLM-256M-Instruct"
CHECKPOINTS = {"smolvlm-500m": "HuggingFaceTB/SmolVLM-500M-Instruct", "smolvlm-256m": CHECKPOINT}
FILES = Path(__file__).resolve().parent.parent / ".cache" / "peers"
OPENVINO = FILES / "openvino"  # an environment of its own
DOCLING = "ibm-granite/granite-docling-258M"
# What each chat template puts before the image, and after the question.
TURNS = {
    **dict.fromkeys(CHECKPOINTS.values(), ("<|im_start|>User:", "<end_of_utterance>\nAssistant:")),
    DOCLING: ("<|start_of_role|>user<|end_of_role|>", "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"),
}
THREADS = 2
TOKENS = 32
# vlm's default caption. The peers get its prompt and its search, but not its pattern, which keeps filler out.
CAPTION_PROMPT, CAPTION_TOKENS, BEAMS, LENGTH_PENALTY = "Describe this image in one short sentence.", 96, 3, 0.5


class Vlm:
    def __init__(self, model="smolvlm-256m", **options):
        import vlm_pipeline

        self.model = vlm_pipeline.load(model, **{"threads": THREADS} | options)

    def answer(self, paths, question, detail, tokens=TOKENS):
        """(text, prompt tokens, new tokens) for each image."""
        if len(paths) == 1:
            answer = self.model.ask(question, paths, detail=detail, max_new_tokens=tokens)
            return [(answer.text, answer.prompt_tokens, answer.completion_tokens)]
        return self.caption(paths, prompt=question, detail=detail, max_new_tokens=tokens)

    def caption(self, paths, **options):
        rows = self.model.caption(paths, **options)
        return [(row["caption"], row["prompt_tokens"], row["completion_tokens"]) for row in rows]


class Transformers:
    def __init__(self, dtype, batch=1, checkpoint=CHECKPOINT, device="cpu", threads=THREADS):
        import torch
        import transformers

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.batch, self.keeps_tags = batch, checkpoint == DOCLING
        self.processor = transformers.AutoProcessor.from_pretrained(
            checkpoint, local_files_only=True, padding_side="left"
        )
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            checkpoint, dtype=dtype, attn_implementation="sdpa", local_files_only=True
        ).to(device)
        self.place = {"device": device, "dtype": self.model.dtype}

    def caption(self, paths):
        search = {"num_beams": BEAMS, "length_penalty": LENGTH_PENALTY, "early_stopping": True}
        return self.answer(paths, CAPTION_PROMPT, "low", CAPTION_TOKENS, **search)

    def answer(self, paths, question, detail, tokens=TOKENS, **search):
        from PIL import Image

        content = [{"type": "image"}, {"type": "text", "text": question}]
        text = self.processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        results, self.processor.image_processor.do_image_splitting = [], detail != "low"
        for start in range(0, len(paths), self.batch):
            images = [[Image.open(path).convert("RGB")] for path in paths[start : start + self.batch]]
            inputs = self.processor(
                text=[text] * len(images),
                images=images,
                padding=True,
                return_tensors="pt",
            ).to(**self.place)
            length = inputs["input_ids"].shape[1]
            written = self.model.generate(**inputs, do_sample=False, use_cache=True, max_new_tokens=tokens, **search)
            for ids in written[:, length:]:
                text_out = self.processor.decode(ids, skip_special_tokens=not self.keeps_tags).strip()
                results.append((text_out, length, len(ids)))
        return results


class OpenVino(Transformers):
    """In an environment of its own, since optimum-intel 2.4 exports this model only with an older transformers.

    python -m venv .cache/peers/openvino
    .cache/peers/openvino/bin/pip install optimum-intel openvino nncf pillow torch==2.13.0 transformers==4.57.6
    .cache/peers/openvino/bin/pip uninstall torchvision
    for model in HuggingFaceTB/SmolVLM-{256M,500M}-Instruct; do for weights in int8 fp16; do
        .cache/peers/openvino/bin/optimum-cli export openvino -m $model \\
            --task image-text-to-text --weight-format $weights .cache/peers/$model/openvino-$weights
    done; done
    """

    def __init__(self, weights, batch=1, checkpoint=CHECKPOINT):
        sys.path.insert(0, str(next(OPENVINO.glob("lib/*/site-packages"))))
        import torch
        import transformers
        from optimum.intel import OVModelForVisualCausalLM

        torch.set_num_threads(THREADS)
        transformers.logging.set_verbosity_error()
        self.batch, self.keeps_tags, self.place = batch, False, {"device": "cpu"}
        self.processor = transformers.AutoProcessor.from_pretrained(
            checkpoint, local_files_only=True, padding_side="left"
        )
        settings = {"INFERENCE_NUM_THREADS": THREADS}
        folder = FILES / checkpoint / f"openvino-{weights}"
        self.model = OVModelForVisualCausalLM.from_pretrained(folder, ov_config=settings)

    def caption(self, paths):
        """This `generate` gives each beam a copy of the image. Encoding only one spares the peer most of its time."""
        encode = self.model.vision_embeddings.forward

        def encode_once(**inputs):
            result = encode(**{name: value[::BEAMS] for name, value in inputs.items()})
            result.last_hidden_state = result.last_hidden_state.repeat(BEAMS, axis=0)
            return result

        with patch.object(self.model.vision_embeddings, "forward", encode_once):
            return super().caption(paths)


class LlamaCppVision:
    """Through libmtmd's C interface, which is what llama-mtmd-cli and llama-server call."""

    def __init__(self, encoder, flash, batch=1, checkpoint=CHECKPOINT, beams=1):
        from tests.oracles import LlamaCpp, llama_cpp

        self.llama, self.batch, self.encoder, self.flash, self.encoders = llama_cpp(), batch, encoder, flash, {}
        self.turn = TURNS[checkpoint]
        self.checkpoint, context = checkpoint, 4096 if checkpoint == DOCLING else 2048 if batch == 1 else 256
        # In one cache for all sequences, a beam's copy costs nothing. Each beam has a spare sequence to be copied to.
        sequences, shares = (2 * beams * batch, True) if beams > 1 else (batch, False)
        settings = {"flash_attn_type": int(flash), "kv_unified": shares}
        self.decoder = LlamaCpp(FILES / checkpoint / "decoder.gguf", THREADS, context, sequences, **settings)
        self.vocabulary = self.llama.llama_model_get_vocab(self.decoder._model)

    def answer(self, paths, question, detail, tokens=TOKENS):
        results = []
        for start in range(0, len(paths), self.batch):
            self.decoder.clear()
            group = paths[start : start + self.batch]
            lengths, firsts = zip(*(self._prefill(*each, question, detail) for each in enumerate(group)), strict=True)
            answers = [[token] for token in firsts]
            for step in range(tokens - 1):
                live = [at for at, ids in enumerate(answers) if not self._ends(ids[-1])]
                if not live:
                    break
                logits = self.decoder.decode([(at, lengths[at] + step, answers[at][-1], True) for at in live])
                for at, token in zip(live, logits.argmax(axis=1), strict=True):
                    answers[at].append(int(token))
            results += [(self._text(ids), length, len(ids)) for ids, length in zip(answers, lengths, strict=True)]
        return results

    def caption(self, paths):
        """llama.cpp has no beam search, so this is vlm's, on its sequences. `paths` must fit one batch."""
        import numpy as np

        memory = self.llama.llama_get_memory(self.decoder._context)
        self.decoder.clear()
        searches = [_Search(2 * BEAMS * at, self._ends) for at in range(len(paths))]
        lengths, logits = [], []
        for search, path in zip(searches, paths, strict=True):
            lengths.append(self._prefill(search.first, path, CAPTION_PROMPT, "low")[0])
            logits.append(self._last_logits().copy())
        for step in range(CAPTION_TOKENS):
            rows, entries = iter(logits), []
            for search, length in zip(searches, lengths, strict=True):
                for source, target, token in search.advance(np.array([next(rows) for _ in search.live]), step):
                    self.llama.llama_memory_seq_rm(memory, target, -1, -1)
                    self.llama.llama_memory_seq_cp(memory, source, target, -1, -1)
                    entries.append((target, length + step, token, True))
            if not entries:
                break
            logits = self.decoder.decode(entries)
        winners = [search.winner() for search in searches]
        return [(self._text(ids), length, len(ids)) for ids, length in zip(winners, lengths, strict=True)]

    def _last_logits(self):
        import numpy as np

        size = self.llama.llama_vocab_n_tokens(self.vocabulary)
        return np.ctypeslib.as_array(self.llama.llama_get_logits_ith(self.decoder._context, -1), [size])

    def _prefill(self, sequence, path, question, detail):
        from llama_cpp import mtmd_cpp as mtmd

        vision = self._vision(detail)
        bitmap = mtmd.mtmd_helper_bitmap_init_from_file(vision, bytes(path), False, mtmd.mtmd_helper_init_opt_default())
        before, after = self.turn[0], question + self.turn[1]
        chunks = self._chunks(vision, before + mtmd.mtmd_default_marker().decode() + after, [bitmap])
        if detail == "low":
            # libmtmd always adds a tile. Leaving it out gives llama.cpp the same single view as the others.
            opening = self._chunks(vision, f"{before}<fake_token_around_image><global-img>", [])
            kinds = [mtmd.mtmd_input_chunk_get_type(chunk) for chunk in chunks]
            chunks = opening + chunks[max(at for at, kind in enumerate(kinds) if kind) :]
        position, context = self.llama.llama_pos(0), self.decoder._context
        for chunk in chunks:
            arguments = (position.value, sequence, 512, chunk == chunks[-1], ctypes.byref(position))
            assert mtmd.mtmd_helper_eval_chunk_single(vision, context, chunk, *arguments) == 0
        mtmd.mtmd_bitmap_free(bitmap)
        return position.value, int(self._last_logits().argmax())

    def _vision(self, detail):
        from llama_cpp import mtmd_cpp as mtmd
        from llama_cpp._logger import llama_log_callback

        if detail not in self.encoders:
            mtmd.mtmd_helper_log_set(llama_log_callback, None)
            settings = mtmd.mtmd_context_params_default()
            settings.n_threads, settings.flash_attn_type = THREADS, int(self.flash)
            settings.use_gpu = settings.print_timings = settings.warmup = False
            path = self._mmproj(detail)
            self.encoders[detail] = mtmd.mtmd_init_from_file(bytes(path), self.decoder._model, settings)
        return self.encoders[detail]

    def _mmproj(self, detail):
        return mmproj(self.checkpoint, self.encoder, detail)

    def _chunks(self, vision, text, bitmaps):
        from llama_cpp import mtmd_cpp as mtmd

        given, chunks = mtmd.mtmd_input_text(), mtmd.mtmd_input_chunks_init()
        given.text, given.text_len, given.parse_special = text.encode(), len(text.encode()), True
        array = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
        assert mtmd.mtmd_tokenize(vision, chunks, ctypes.byref(given), array, len(bitmaps)) == 0
        return [mtmd.mtmd_input_chunks_get(chunks, at) for at in range(mtmd.mtmd_input_chunks_size(chunks))]

    def _ends(self, token):
        return self.llama.llama_vocab_is_eog(self.vocabulary, token)

    def _text(self, ids):
        buffer, array = ctypes.create_string_buffer(1 << 16), (self.llama.llama_token * len(ids))(*ids)
        size = self.llama.llama_detokenize(
            self.vocabulary, array, len(ids), buffer, len(buffer), False, self.checkpoint == DOCLING
        )
        return buffer.raw[:size].decode(errors="replace").strip()


class _Search:
    """One image's beams, as (log-probability, tokens, sequence). Its sequences start at `first`."""

    def __init__(self, first, ends):
        self.first, self._ends = first, ends
        self.live, self._ended = [(0.0, [], first)], []

    def advance(self, logits, step):
        """Return the sequence that each new beam is copied from, its own, and its token."""
        import numpy as np

        found = []
        for (logprob, tokens, sequence), row in zip(self.live, logits, strict=True):
            logprobs = row - row.max() - np.log(np.exp(row - row.max()).sum())
            for token in np.argpartition(-logprobs, 2 * BEAMS)[: 2 * BEAMS].tolist():
                found.append((logprob + float(logprobs[token]), [*tokens, token], sequence))
        found.sort(reverse=True)
        self._ended += [beam for beam in found[:BEAMS] if self._ends(beam[1][-1])]
        going = [beam for beam in found if not self._ends(beam[1][-1])][: BEAMS if len(self._ended) < BEAMS else 0]
        free = self.first + BEAMS * (1 - step % 2)
        self.live = [(logprob, tokens, free + at) for at, (logprob, tokens, _) in enumerate(going)]
        return [(source, free + at, tokens[-1]) for at, (_, tokens, source) in enumerate(going)]

    def winner(self):
        return max(self._ended or self.live, key=lambda beam: beam[0] / len(beam[1]) ** LENGTH_PENALTY)[1]


def mmproj(checkpoint, encoder, detail):
    return FILES / checkpoint / f"mmproj-{encoder}-{'small' if detail == 'low' else 'tiled'}.gguf"


def prepare_peer_files(checkpoint=CHECKPOINT):
    """The checkpoint, and llama.cpp's files as its own converter writes them."""
    import shutil

    from gguf import GGUFReader
    from huggingface_hub import snapshot_download

    from tests.oracles import convert, hf_to_gguf

    if mmproj(checkpoint, "q8_0", "low").exists():
        return
    (FILES / checkpoint).mkdir(parents=True, exist_ok=True)
    source = snapshot_download(checkpoint, ignore_patterns=["onnx/*"])
    encoders = [hf_to_gguf(source, mmproj(checkpoint, kind, "high"), kind, "--mmproj") for kind in ("f16", "q8_0")]
    convert(hf_to_gguf(source, FILES / checkpoint / "decoder.gguf", "q8_0"), *encoders)
    for kind in ("f16", "q8_0"):
        # For one view, spare llama.cpp the enlargement to 2048 pixels that tiling starts with.
        reader = GGUFReader(shutil.copy(mmproj(checkpoint, kind, "high"), mmproj(checkpoint, kind, "low")), "r+")
        reader.fields["clip.vision.preproc_image_size"].parts[-1][0] = 512


CONTENDERS = {"vlm": Vlm, "transformers": Transformers, "llama.cpp": LlamaCppVision, "openvino": OpenVino}

if __name__ == "__main__":
    name, settings, image, asked = sys.argv[1:]
    (answer,) = CONTENDERS[name](**json.loads(settings)).answer([Path(image)], asked, "high")
    print(json.dumps(dict(zip(("text", "prompt_tokens", "completion_tokens"), answer, strict=True))))
