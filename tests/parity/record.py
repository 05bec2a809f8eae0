"""Records transformers' results, so that `make test` needs no torch: python -m tests.parity.record"""

import json

import numpy as np
from PIL import Image

from tests.parity import cases
from vlm_pipeline import read_image
from vlm_pipeline.samples import SAMPLES


def process(processor, images, detail, question):
    content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    pictures = [[Image.fromarray(image) for image in images]] if images else None
    return processor(text=text, images=pictures, do_image_splitting=detail == "high", return_tensors="pt")


def record_prompts(processor):
    for width, height in cases.SIZES:
        for detail in ("low", "high"):
            inputs = process(processor, [cases.pattern(width, height)], detail, cases.QUESTION)
            ids = inputs["input_ids"][0].numpy().astype(np.int32)
            views = np.rint(inputs["pixel_values"][0].numpy() * 127.5 + 127.5).astype(np.uint8).transpose(0, 2, 3, 1)
            markers = [token for token in processor.tokenizer.convert_ids_to_tokens(ids) if token.startswith("<row_")]
            yield {
                "size": [width, height],
                "detail": detail,
                "tiles": [int(part) for part in markers[-1][5:-1].split("_col_")] if markers else [0, 0],
                "token_count": len(ids),
                "token_ids": cases.digest(ids),
                "pixels": cases.digest(views),
            }


def record_answers(processor, model):
    for names, detail, question in cases.ANSWERS:
        inputs = process(processor, [read_image(SAMPLES / name) for name in names], detail, question)
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=cases.ANSWER_TOKENS)[0]
        new = ids[inputs["input_ids"].shape[1] :]
        text = processor.decode(new, skip_special_tokens=True).lstrip()
        yield {"images": names, "detail": detail, "question": question, "text": text, "tokens": len(new)}


def main():
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(cases.CHECKPOINT)
    model = transformers.AutoModelForImageTextToText.from_pretrained(cases.CHECKPOINT, dtype=torch.float32)
    record = {
        "transformers": transformers.__version__,
        "image_token": model.config.image_token_id,
        "prompts": list(record_prompts(processor)),
        "answers": list(record_answers(processor, model)),
    }
    cases.EXPECTED.write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
