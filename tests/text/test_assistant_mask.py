import re
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.text.assistant_mask import compute_assistant_mask
from omniquant.text.documents import Document
from omniquant.text.tokens import encode_document

# The brackets mark the assistant's text. They become generation tags for the reference mask, which
# transformers computes, and are removed for the mask under test.
CALLS = "{% for c in m.tool_calls %}<system>{{ c.function | tojson }}{% endfor %}"
TEMPLATES = {
    "role_headers": "{% for m in messages %}<s>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
    "«{{ m.content | trim }}" + CALLS + "<end>»{% else %}{{ m.content | tojson }}<end>{% endif %}"
    "{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}",
    "system_prompt_in_last_turn": "{% for m in messages[1:] %}{% if m.role == 'assistant' %}"
    "«{{ m.content | trim }}" + CALLS + "</s>»{% else %}[INST]"
    "{% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}[/INST]"
    "{% endif %}{% endfor %}",
    "reasoning_only_in_last_turn": "{% for m in messages %}{% if m.role == 'assistant' %}"
    "<assistant>«{% if loop.last %}(think){{ m.reasoning_content }}(/think){% endif %}"
    "{{ m.content | trim }}" + CALLS + "<end>»{% else %}<user>{{ m.content }}<end>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}",
    "eos_ends_last_turn": "{% for m in messages %}{% if m.role == 'assistant' %}<assistant>"
    "«{{ m.content | trim }}" + CALLS + "{{ '</s>' if loop.last else '<end>' }}»{% else %}<user>"
    "{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}",
    "inspects_end_of_content": "{% for m in messages %}{% if m.role == 'assistant' %}"
    "<assistant>«{{ m.content | trim }}" + CALLS + "<end>»{% else %}"
    "{{ '<system>' if m.content.endswith('?') else '<user>' }}{{ m.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}",
}
CALL = {"type": "function", "function": {"name": "get_tide", "arguments": {"port": "Dover"}}}


def compute_mask(messages, tokenizer):
    document = Document(messages, "a conversation")
    token_ids = encode_document(document, tokenizer)
    return token_ids, compute_assistant_mask(document, token_ids, tokenizer)


@pytest.mark.parametrize("name", TEMPLATES)
def test_assistant_mask_matches_generation_tags(make_tokenizer, name):
    tokenizer = make_tokenizer(chat_template=re.sub("[«»]", "", TEMPLATES[name]))
    tagged = TEMPLATES[name].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    contents = st.sampled_from(["", "Yes", " Yes\n", "assistant", "Why?", "<end", "a b"])

    @settings(max_examples=20, deadline=None, derandomize=True, database=None)
    @given(turns=st.lists(st.tuples(contents, contents, st.booleans()), min_size=1, max_size=3))
    def check_conversation(turns):
        messages = [{"role": "system", "content": "Yes"}]
        for question, answer, has_call in turns:
            reply = {"role": "assistant", "content": answer, "reasoning_content": "Hmm"}
            messages.append({"role": "user", "content": question})
            messages.append(reply | {"tool_calls": [CALL] * 2} if has_call else reply)
        expected = tokenizer.apply_chat_template(
            messages, chat_template=tagged, return_assistant_tokens_mask=True
        )
        assert compute_mask(messages, tokenizer) == (
            expected["input_ids"],
            list(map(bool, expected["assistant_masks"])),
        )

    check_conversation()


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, ["Welcome", "Hello", "Anything else?"]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content + '\n' }}{% endfor %}"
            "{% if add_generation_prompt %}assistant:{% endif %}",
            ["Welcome", "Hello", "Anything else?"],
        ),
        (
            "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
            "{{ '<assistant>' if add_generation_prompt else '</s>' }}",
            ["Welcome<end>", "Hello<end>", "Anything else?<end>"],
        ),
    ],
)
def test_assistant_mask_covers_first_and_consecutive_replies(make_tokenizer, template, expected):
    tokenizer = make_tokenizer(chat_template=template)
    roles = ["assistant", "user", "assistant", "assistant"]
    contents = ["Welcome", "Hello", "Hello", "Anything else?"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)]
    pairs = zip(*compute_mask(messages, tokenizer), strict=True)
    replies = [
        tokenizer.decode([token_id for token_id, _ in group])
        for is_assistant, group in groupby(pairs, lambda pair: pair[1])
        if is_assistant
    ]
    assert replies == expected
