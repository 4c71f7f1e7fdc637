import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import omniquant
from omniquant.errors import OmniQuantError
from omniquant.evaluation.generation import AnswerGenerator
from omniquant.evaluation.model_spec import ModelSpec
from omniquant.evaluation.questions import Question
from omniquant.testing import save_tiny_model
from tests.evaluation.mock_judge import KEY

QUESTIONS = ["What is the capital?", "The fox?", "<b>Paris</b>"]


@pytest.fixture
def questions(tmp_path):
    (tmp_path / "questions.txt").write_text("\n".join(QUESTIONS))
    return tmp_path / "questions.txt"


@pytest.fixture
def run_compare(model, checkpoint, questions, judge):
    def compare_models(**options):
        defaults = {"judge_url": judge.url, "judge_model": "j", "max_tokens": 8}
        return omniquant.compare(model, checkpoint, questions, **defaults | options)

    return compare_models


def generate_reference_answer(model_directory, *texts):
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    roles = ("user", "assistant", "user")
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    output_ids = model.generate(torch.tensor([ids]), max_new_tokens=8, eos_token_id=2)
    text = tokenizer.decode(output_ids[0, len(ids) :])
    return text.removesuffix(tokenizer.eos_token).strip()


def test_compare_counts_wins_and_redacts_api_key(model, checkpoint, questions, judge, run_command):
    preferred_answers = [generate_reference_answer(model, question) for question in QUESTIONS]

    def make_reply(question, first, second):
        choice = "tie" if first == second else "A" if first in preferred_answers else "B"
        return f"Not [[B]] or [[A]] by {KEY}, but [[{choice}]]"

    judge.make_reply = make_reply
    output = run_command(
        *("compare", model, checkpoint, "--questions", questions, "--max-tokens=8", "--json"),
        *("--judge-url", judge.url, "--judge-model=j"),
    )
    result = json.loads(output)
    assert [round_["answer"] for round_ in result["rounds"]] == preferred_answers
    assert [result[key] for key in ("wins", "ties", "losses", "win_rate")] == [6, 0, 0, 1]
    assert result["method"] == "model-judged"
    assert KEY not in output
    assert set(judge.received_requests) == {("/v1/chat/completions", f"Bearer {KEY}", "j")}


def test_compare_cancels_judge_position_bias(run_compare, judge, monkeypatch):
    monkeypatch.delenv("OMNIQUANT_JUDGE_KEY")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    judge.make_reply = lambda *_: "[[A]]"
    result = run_compare()
    assert (result.wins, result.losses, result.win_rate, result.order_dependent) == (3, 3, 0.5, 3)
    assert {authorization for _, authorization, _ in judge.received_requests} == {None}


def test_compare_excludes_questions_missing_a_verdict(run_compare, judge):
    check_reply, retried_error, fatal_error = "[[A]]", (429, "busy"), (400, "too long")
    replies = iter(
        [check_reply, retried_error, "[[TIE]]", "[[B]]", "[[B]]", "No idea.", fatal_error, "[[A]]"]
    )
    judge.make_reply = lambda *_: next(replies)
    result = run_compare()
    assert (result.wins, result.ties, result.losses, result.unjudged) == (1, 1, 0, 2)
    assert (result.win_rate, result.win_rate_stderr) == (0.75, None)


@pytest.mark.usefixtures("forbid_loading")
@pytest.mark.parametrize(
    ("reply", "options", "message"),
    [
        ((401, f"bad key {KEY}"), {}, r"status 401: bad key \[key\]"),
        ((307, "moved"), {}, "status 307"),
        ((200, "<html>"), {}, "no chat completion"),
        ("Both are fine.", {}, "chose no answer"),
        ("[[A]]", {"max_tokens": 300}, "lower --max-tokens"),
        ("[[A]]", {"judge_url": "judge/v1"}, "must have the form"),
    ],
)
def test_compare_fails_before_loading_models(run_compare, judge, reply, options, message):
    judge.make_reply = lambda *_: reply
    with pytest.raises(OmniQuantError, match=message):
        run_compare(**options)
    assert len(judge.received_requests) <= 1


def test_compare_judges_each_turn_with_each_models_own_history(tmp_path, model, checkpoint, judge):
    path = tmp_path / "questions.jsonl"
    path.write_text(json.dumps({"turns": QUESTIONS[:2]}))
    judge.make_reply = lambda *_: "[[A]]"
    result = omniquant.compare(
        model, checkpoint, path, judge_url=judge.url, judge_model="j", max_tokens=8
    )
    first, second = result.rounds
    assert (second.question_index, second.turn_index, result.judged_questions) == (0, 1, 1)
    assert second.answer == generate_reference_answer(
        model, first.question, first.answer, QUESTIONS[1]
    )
    swapped_prompt = judge.received_bodies[-1]["messages"][0]["content"]
    history = swapped_prompt.partition("<history A>")[2].partition("</history A>")[0]
    assert [message["content"] for message in json.loads(history)] == [
        first.question,
        first.rival_answer,
    ]


class ScriptedBackend:
    def __init__(self, token_ids):
        self.token_ids = token_ids

    def reset(self):
        self.remaining_ids = iter(self.token_ids)

    def step(self, _):
        return torch.eye(320)[next(self.remaining_ids)]


@pytest.mark.parametrize(
    ("tokens", "expected", "is_truncated"),
    [
        (["a", "<|im_start|>", "b", "<|im_end|>"], "a<|im_start|>b", False),
        (["a", "z"], "a", False),
        (["a", "b", "c", "d", "e"], "abcd", True),
    ],
    ids=["end-of-turn", "config-eos", "limit"],
)
def test_answer_ends_only_on_stop_tokens(tmp_path, tokens, expected, is_truncated):
    tokenizer = AutoTokenizer.from_pretrained(save_tiny_model(tmp_path, "llama"))
    # As in many fine-tuned models, no config names the token that ends a turn.
    tokenizer.eos_token = "<|endoftext|>"
    tokenizer.save_pretrained(tmp_path)
    for name in ("config.json", "generation_config.json"):
        config = json.loads((tmp_path / name).read_text())
        config["eos_token_id"] = tokenizer.convert_tokens_to_ids("z")
        (tmp_path / name).write_text(json.dumps(config))
    generator = AnswerGenerator(ModelSpec.open(tmp_path), [Question(("Hi",))], 4)
    ((answer,),) = generator.generate_answers(
        ScriptedBackend(tokenizer.convert_tokens_to_ids(tokens))
    )
    assert (answer.text, answer.is_truncated) == (expected, is_truncated)


def test_answer_generator_rejects_converted_chat_model_without_template(tmp_path):
    save_tiny_model(tmp_path, "llama")
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "mlc-chat-config.json").write_text('{"conv_template": {"name": "chatml"}}')
    spec = ModelSpec(tmp_path, "converted", 320, 300, "mlc", "cpu")
    with pytest.raises(OmniQuantError, match=r"copy chat_template\.jinja"):
        AnswerGenerator(spec, [Question(("Hi",))], 4)
