from hypothesis import given, settings
from hypothesis import strategies as st

from omniquant.errors import OmniQuantError
from omniquant.text import documents
from omniquant.text.documents import parse_record, split_into_passages
from omniquant.text.tokens import encode_document

VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1.5, float("nan"), "", "a", "[1]", "{}", "\ud83d", "user"]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from(["type", "text", "function", "name"]), values, max_size=2)
    ),
    max_leaves=3,
)
MESSAGES = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "tool", "function_call", None]), "content": VALUES},
    optional={"tool_calls": VALUES},
)
RECORDS = st.dictionaries(
    st.sampled_from(["text", "messages", "prompt", "output", "history", "system", "tools"]),
    VALUES | st.lists(MESSAGES, max_size=2),
    max_size=3,
)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(record=RECORDS)
def test_parse_record_gives_tokens_or_error_with_location(tokenizer, record):
    try:
        document, _ = parse_record(record, "line 7")
        token_ids = encode_document(document, tokenizer) if document else []
    except OmniQuantError as error:
        is_valid = str(error).startswith("line 7 ")
    else:
        is_valid = bool(token_ids) == bool(document and document.body)
    assert is_valid


def test_split_into_passages_cuts_at_line_ends_for_any_chunk_size(monkeypatch):
    monkeypatch.setattr(documents, "_MAX_PASSAGE_CHARACTERS", 8)
    text = "abcde\nfghijklmnop\nq\nrs"
    for size in range(1, len(text) + 1):
        chunks = [text[start : start + size] for start in range(0, len(text), size)]
        assert [
            (passage.body, passage.is_continuation) for passage in split_into_passages(chunks, "a")
        ] == [("abcde\n", False), ("fghijklm", True), ("nop\nq\nrs", True)]
