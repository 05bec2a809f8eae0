import gc
import json
import weakref

import jsonschema
import numpy as np
import pydantic
import pytest

from tests.decoders.gguf.vocabularies import byte_level, small_tokenizer, token_of
from tests.llama_cpp_source import llama_cpp_source
from tests.ui.server.review import REVIEW_SCHEMA, text_between
from vlm_pipeline.decoders.gguf.sampling.beam_search import BeamSearch
from vlm_pipeline.decoders.gguf.sampling.choices import MAX_CHOICE_CHARACTERS
from vlm_pipeline.decoders.gguf.sampling.completion import Completion, Start
from vlm_pipeline.decoders.gguf.text.tokenizer import Tokenizer
from vlm_pipeline.errors import InputError, VlmError
from vlm_pipeline.gguf_format.reader import GgufFile
from vlm_pipeline.options.generation import GenerationOptions
from vlm_pipeline.options.schema import MAX_REFERENCE_DEPTH

END = "<|im_end|>"
SIZE = small_tokenizer().size
PROMPT = np.array([0, -1, 1], dtype=np.int32)


def start(room=5000, raw=False, **options):
    return Completion(small_tokenizer(), GenerationOptions(**options), Start(PROMPT, room, "raw" if raw else "answer"))


def finish(completion, steps):
    text = ""
    while completion.finish_reason is None:
        text += completion.accept(next(steps)[None]).text
    return text


def saying(text):
    for token in small_tokenizer().encode(text, special=True):
        logits = np.zeros(SIZE + 3, dtype=np.float32)
        logits[token], logits[-1] = 20, 99  # the padding is no token
        yield logits


def believing(*steps):
    for step in steps:
        logits = np.full(SIZE, -50, dtype=np.float32)
        logits[list(map(token_of, step))] = np.log(list(step.values()))
        yield logits


def babbling(seed, size=SIZE):
    rng = np.random.default_rng(seed)
    while True:
        yield rng.normal(size=size).astype(np.float32)


@pytest.mark.parametrize(
    ("said", "settings", "expected"),
    [
        (f" é<s>!{END}", {}, ("é!", "stop", 6)),
        (f" a{END}", {"raw": True}, (" a", "stop", 3)),
        (f"a<s><think>{END}", {"skip_special_token": False}, (f"a<s><think>{END}", "stop", 4)),
        (f"a{END}", {"max_new_tokens": 2}, ("a", "stop", 2)),
        ("abcd", {"max_new_tokens": 2, "stop": "bc"}, ("ab", "length", 2)),
        ("abcd", {"room": 3}, ("abc", "length", 3)),
        ("abcd", {"stop": "bc"}, ("a", "stop", 3)),
        ("la " * 200, {}, ("la " * 85 + "l", "repetition", 256)),
        ('{"a": 1}', {"schema": "a int", "max_new_tokens": 8}, ('{"a": 1}', "stop", 8)),
        ('{"a": 1}', {"schema": "a int", "max_new_tokens": 7}, ('{"a": 1', "length", 7)),
        (f"12{END}", {"schema": {"type": "integer"}, "skip_special_token": False}, ("12", "stop", 3)),
        ("123", {"schema": {"type": "integer"}, "max_new_tokens": 2}, ("12", "length", 2)),
        (f'{{"a": "hi{END}{END}', {"schema": "a"}, ('{"a": "hi"}', "stop", 11)),
        (f'{{"a": [1{END}{END}', {"schema": "a int[]"}, ('{"a": [1]}', "stop", 10)),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_how_answers_end(said, settings, expected):
    completion = start(**settings)
    assert (
        finish(completion, saying(said)),
        completion.finish_reason,
        completion.answer().completion_tokens,
    ) == expected


def test_the_repeat_penalty_sees_the_prompt_but_not_image_rows():
    logits = np.zeros(SIZE, dtype=np.float32)
    logits[[0, SIZE - 1, 7]] = 4, 3, 2.5
    (completion := start(repeat_penalty=2)).accept(logits[None])
    assert completion.tokens == [SIZE - 1]


@pytest.mark.parametrize("settings", [{}, {"schema": "a"}, {"choices": "a,b"}])
def test_nan_is_an_error(settings):
    logits = np.zeros(SIZE, dtype=np.float32)
    logits[token_of("z")] = np.nan
    with pytest.raises(VlmError, match="not finite"):
        start(**settings).accept(logits[None])


class Line(pydantic.BaseModel, extra="forbid"):
    price: float


class Receipt(pydantic.BaseModel, extra="forbid"):
    lines: list[Line]
    shop: str | None


@pytest.mark.parametrize(
    "schema",
    [REVIEW_SCHEMA, Receipt, "name, total float, tags list, ok bool", {"enum": ["é猫", "<s>", "<think>", None]}],
)
@pytest.mark.parametrize("seed", range(4))
def test_any_model_follows_the_schema(schema, seed):
    completion = start(schema=schema, temperature=seed % 2, seed=seed, max_new_tokens=5000)
    text = finish(completion, babbling(seed))
    assert completion.finish_reason == "stop"
    jsonschema.validate(json.loads(text), GenerationOptions(schema=schema).schema)


def test_properties_imply_an_object():
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"]}
    assert finish(start(schema=schema, max_new_tokens=3), saying("123")) == '{"a'


def test_the_longest_chain_of_references_compiles():
    def chain(length):
        links = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}, "type": "array"} for n in range(length)}
        return {"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}}

    assert finish(start(schema=chain(MAX_REFERENCE_DEPTH // 4 - 1)), saying("[]")) == "[]"
    with pytest.raises(InputError, match="too many definitions"):
        start(schema=chain(MAX_REFERENCE_DEPTH // 4))


def test_a_schema_may_call_for_repetition():
    said = json.dumps({"a": "la " * 150})
    assert finish(start(schema={"properties": {"a": {"type": "string", "minLength": 450}}}), saying(said)) == said


def test_a_loop_under_a_schema_is_ended_and_marked():
    completion = start(schema="a")
    text = finish(completion, saying(json.dumps({"a": "la " * 150})))
    assert json.loads(text)["a"].startswith("la la") and len(text) < 300
    assert (completion.answer().confidences, "repeating" in completion.answer().notes[0]) == ({"a": 0}, True)


def test_an_endless_number_is_cut_off_and_not_passed_off_as_a_value():
    completion = start(schema="a int")
    text = finish(completion, saying('{"a": ' + "1234567890" * 30))
    assert completion.finish_reason == "repetition" and len(text) < 100


def test_a_string_holds_quotation_marks():
    completion, text = start(schema="a"), ""
    wishes = iter('{"a": "Says "Stop" here"}')
    while completion.finish_reason is None:
        wish = '"' if text.endswith("\\") else next(wishes)  # the escape takes a step of its own
        text += completion.accept(next(saying(wish))[None]).text
    assert json.loads(text) == {"a": 'Says "Stop" here'}


def test_each_field_has_the_confidence_of_its_own_tokens():
    completion = start(schema="a int, b int")
    steps = [{char: 1} for char in '{"a": 1, "b": '] + [{"2": 0.6, "7": 0.4}, {"}": 1}]
    assert finish(completion, believing(*steps)) == '{"a": 1, "b": 2}'
    assert completion.answer().confidences == pytest.approx({"a": 1, "b": 0.6})
    assert completion.answer().confidence == pytest.approx(0.6)


def test_logprobs_and_their_alternatives():
    completion = start(logprobs=2)
    finish(completion, believing({"a": 0.7, "b": 0.2, "c": 0.1}, {".": 0.5, "!": 0.5}, {END: 1}))
    first, _ = completion.answer().logprobs
    assert [(each.token, round(np.exp(each.logprob), 3)) for each in first.top] == [("a", 0.7), ("b", 0.2)]
    assert completion.answer().confidence == pytest.approx(0.7)  # doubt about punctuation does not count


@pytest.mark.parametrize(
    ("kind", "said"), [("open_thought", "hm\n</think>\n\nyes"), ("may_think", "<think>hm</think>yes")]
)
def test_thoughts_are_kept_apart(kind, said):
    completion = Completion(small_tokenizer(), GenerationOptions(), Start(PROMPT, 99, kind))
    assert (finish(completion, saying(said + END)), completion.answer().thinking) == ("yes", "hm")


def searched(chances, **options):
    search, texts = BeamSearch(small_tokenizer(), GenerationOptions(beams=2, **options), Start(PROMPT, 9)), [""]
    while not (text := search.accept(np.stack([*believing(*(chances.get(each, {END: 1}) for each in texts))])).text):
        pieces = (small_tokenizer().piece(token).decode() for token in search.next_tokens)
        texts = [texts[parent] + piece for parent, piece in zip(search.parents, pieces, strict=True)]
    return text, search.answer().confidence


def test_beam_search_finds_what_greedy_decoding_misses():
    chances = {"": {"a": 0.6, "b": 0.4}, "a": {"x": 0.4, "y": 0.3, "z": 0.3}, "b": {"x": 1}}
    assert searched(chances) == ("bx", pytest.approx(0.4))


def test_a_beam_gains_nothing_from_the_tokens_that_a_pattern_bars():
    chances = {"": {"a": 0.6, "b": 0.4}, "a": {"z": 0.99, "x": 0.01}, "b": {"x": 1}}
    assert searched(chances, regex="[ab]x") == ("bx", pytest.approx(0.4))


def test_a_stop_string_never_makes_cut_json_a_success():
    with pytest.raises(VlmError, match="stop string cut"):
        finish(start(schema="a, b", stop=","), babbling(0))
    assert finish(start(schema="a int", stop="}\n"), saying('{"a": 1}')) == '{"a": 1}'


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"schema": {"type": "text"}}, "text"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"type": "string", "pattern": "("}}, "cannot be used"),
        ({"schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be used"),
        ({"schema": {"$ref": "#/$defs/gone"}}, "gone"),
        ({"schema": {"$ref": "#"}}, "no value satisfies"),
        ({"regex": "("}, "regular expression cannot be used"),
        ({"choices": "a b,c", "stop": " "}, "`stop`"),
        ({"choices": ["a" * MAX_CHOICE_CHARACTERS, "b"]}, "fewer choices"),
    ],
)
def test_unusable_constraints_fail_at_the_call(settings, named):
    with pytest.raises(InputError, match=named) as raised:
        start(**settings)
    assert "\n" not in str(raised.value)


def test_caches_let_a_tokenizer_go():
    tokenizer = Tokenizer(byte_level())
    Completion(tokenizer, GenerationOptions(schema="a"), Start(PROMPT, 9))
    alive = weakref.ref(tokenizer)
    del tokenizer
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("choices", "steps", "expected", "probability"),
    [
        ("yes,no", [{" Yes": 0.2, "yes": 0.1, " no": 0.25, "?": 0.45}], "yes", 0.3 / 0.55),
        ("YES,no", [{" Yes": 0.9, "no": 0.1}], "YES", 0.9),
        ("yes,Yes", [{" Yes": 0.7, " yes": 0.3}], "Yes", 0.7),
        ("cat,cat food", [{" cat": 1}, {" food": 0.3, ".": 0.3, END: 0.3, "s": 0.1}], "cat", 2 / 3),
        ("cat,cat food,no", [{" cat": 0.8, "no": 0.2}, {" food": 0.75, END: 0.25}], "cat food", 0.6),
        ("cat,cat food,no", [{" cat": 0.6, "no": 0.4}, {" food": 0.5, END: 0.5}], "no", 0.4),
        ("1,10,2", [{" ": 1}, {"1": 0.9, "2": 0.1}, {"0": 0.8, END: 0.2}], "10", 0.72),
        ("ape,cat", [{"A": 0.9, "cat": 0.1}, {" cat": 0.99, "p": 0.01}, {"e": 1}], "cat", 0.1 / 0.109),
        ("1,1.5", [{"1": 1}, {".": 0.8, END: 0.2}, {END: 0.75, "5": 0.25}], "1", 0.8),
        ("cat food,no", [{"cat": 0.6, "no": 0.4}], "cat food", 0.6),
        ([" only\n"], [{"?": 1}], " only\n", 1),
    ],
)
def test_choices(choices, steps, expected, probability):
    completion = start(choices=choices)
    assert finish(completion, believing(*steps)) == expected
    assert (completion.finish_reason, completion.answer().completion_tokens) == ("stop", len(steps))
    assert completion.answer().confidence == pytest.approx(probability, abs=1e-4)


def test_a_second_group_of_choices_gets_a_pass_of_its_own():
    completion, first = start(choices="a1,a2,b1,b2"), {"a": 0.55, "b": 0.45}
    for logits in believing(first, {"1": 0.5, "2": 0.5}):
        completion.accept(logits[None])
    assert completion.starts_over
    assert finish(completion, believing(first, {"1": 0.1, "2": 0.9})) == "b2"
    assert (completion.answer().confidence, completion.answer().completion_tokens) == (pytest.approx(0.405), 2)


def test_one_token_is_enough_for_choices_that_start_differently():
    assert finish(start(choices="ape,cat", max_new_tokens=1), believing({"A": 0.9, "cat": 0.1})) == "ape"


def test_choices_are_sampled_by_their_probability():
    answers = [
        finish(start(choices="yes,no", temperature=1, seed=seed), believing({" yes": 0.75, "No": 0.25}))
        for seed in range(200)
    ]
    assert 130 < answers.count("yes") < 170


def test_an_undecided_choice_is_cut_off():
    completion = start(choices="cat,cat food", max_new_tokens=1)
    assert (finish(completion, believing({" cat": 1})), completion.finish_reason) == ("", "length")


def test_any_model_gives_one_of_the_choices():
    rng = np.random.default_rng(0)
    for seed in range(100):
        choices = tuple({"".join(rng.choice([*"aA 1é,", "<s>"], rng.integers(1, 4))): 0 for _ in range(5)})
        completion = start(choices=choices)
        assert finish(completion, babbling(seed)) in choices
        assert 1 / len(choices) - 1e-6 <= completion.answer().confidence <= 1


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama-spm", "qwen2"])
def test_published_vocabularies_follow_a_schema(name):
    tokenizer = Tokenizer(GgufFile(llama_cpp_source() / "models" / f"ggml-vocab-{name}.gguf").metadata)
    fields = {"größe 猫": text_between(5, 30), "e\u0301": {"enum": ["🙂", "<s> <|im_end|>"]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    for seed in range(3):
        completion = Completion(tokenizer, GenerationOptions(schema=schema), Start(PROMPT, 200))
        jsonschema.validate(json.loads(finish(completion, babbling(seed, tokenizer.size))), schema)
