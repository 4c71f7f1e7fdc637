import random

import pytest
from transformers import AutoTokenizer

from omniquant.models.chat_template import PromptEncoder
from omniquant.runtime.detokenizer import Detokenizer
from tests.tokenizer_cases import TOKENIZER_CASES, save_tokenizer

TEXTS = ["\n", " ", "é", "東京", " 🙂", "\ufffd", "Hi a", " .", " ' ", " n't", "'s", "n", "</s>"]


def stream_tokens(encoder, token_ids):
    detokenizer = Detokenizer(encoder.tokenizer, encoder.snapshot.clean_up_spaces)
    return [*map(detokenizer.append_token, token_ids), detokenizer.flush()]


@pytest.mark.parametrize("case", TOKENIZER_CASES)
def test_streamed_text_matches_transformers_at_every_cut_point(tmp_path, case):
    encoder = PromptEncoder(save_tokenizer(tmp_path, case))
    reference, rng = AutoTokenizer.from_pretrained(tmp_path), random.Random(case)
    encoded_texts = [reference.encode(text, add_special_tokens=False) for text in TEXTS]
    for _ in range(40):
        token_ids = []
        for ids in rng.choices(encoded_texts, k=8):
            # A model can emit part of a character, any token, or an id in the vocabulary's padding.
            token_ids += rng.choice([ids, ids, ids[:-1], ids[1:], [rng.randrange(330)]])
        for length in range(len(token_ids) + 1):
            expected = reference.decode(token_ids[:length], skip_special_tokens=True)
            assert "".join(stream_tokens(encoder, token_ids[:length])) == expected, token_ids


def test_detokenizer_holds_back_only_text_that_can_change(tmp_path):
    encoder = PromptEncoder(save_tokenizer(tmp_path, "byte_fallback"))
    tokens = ["▁Hi", "<0x0A>", "▁a", "<0x0A>", "</s>", "<0xF0>", "<0x9F>", "▁a"]
    fragments = stream_tokens(encoder, map(encoder.tokenizer.token_to_id, tokens))
    assert fragments == ["Hi", "", "\n a", "", "", "", "", "\ufffd\ufffd\ufffd a", ""]
