"""Chat templates that publishers ship but do not use themselves."""

import re
from typing import Any

TEMPLATE = "tokenizer.chat_template"
QWEN_SYSTEM = re.compile(r"(?:You are Qwen, created by Alibaba Cloud\. )?You are a helpful assistant\.")
# That of the `internvl2_5` conversation in the publisher's code, which InternVL3 uses too.
INTERNVL_SYSTEM = (
    "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"
)


def correct_template(metadata: dict[str, Any]) -> None:
    """InternVL3's tokenizer still has the template of the Qwen model that it was trained from.

    Done on loading, so that it also reaches earlier conversions and other converters' files.
    """
    template = str(metadata.get(TEMPLATE, ""))
    if QWEN_SYSTEM.search(template) and "<IMG_CONTEXT>" in metadata.get("tokenizer.ggml.tokens", ()):
        metadata[TEMPLATE] = QWEN_SYSTEM.sub(INTERNVL_SYSTEM, template)
