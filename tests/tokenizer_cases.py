"""Small tokenizers of each kind, saved as models on the Hub save them."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from tokenizers.processors import TemplateProcessing

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
CHARACTERS = list("abcdefghijklmnopqrstuvwxyzH.,?!'12")
WORD_PIECES = ["▁", *CHARACTERS, "▁▁", "▁a", "▁'", "▁.", "▁n", "Hi", "▁Hi"]
WORD_PIECE_MERGES = [*(("▁", piece) for piece in "▁a'.n"), ("H", "i"), ("▁", "Hi")]


def number_tokens(tokens):
    return {token: index for index, token in enumerate([*SPECIAL_TOKENS, *tokens])}


def build_byte_level():
    merges = [("Ġ", "Ġ"), ("1", "2"), ("Ġ", "ð"), ("Ã", "©"), ("©", "Ã"), ("Ġ", ".")]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE(number_tokens(tokens), merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def build_byte_fallback():
    vocabulary = number_tokens([*BYTE_TOKENS, *WORD_PIECES])
    tokenizer = Tokenizer(models.BPE(vocabulary, WORD_PIECE_MERGES, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def build_unigram():
    vocabulary = [(token, -1.0) for token in number_tokens(WORD_PIECES)]
    tokenizer = Tokenizer(models.Unigram(vocabulary, unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return tokenizer


def build_word_piece():
    vocabulary = number_tokens([*CHARACTERS, *(f"##{character}" for character in "ist'")])
    tokenizer = Tokenizer(models.WordPiece(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.WordPiece()
    return tokenizer


def build_truncating():
    tokenizer = build_byte_level()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=512)
    return tokenizer


# The tokenizer, and the fields of tokenizer_config.json. A tokenizer class overrides the former.
TOKENIZER_CASES = {
    "byte_level": (build_byte_level, {"clean_up_tokenization_spaces": True}),
    "byte_level_as_qwen2": (build_byte_level, {"tokenizer_class": "Qwen2Tokenizer"}),
    "byte_level_as_gpt2": (
        build_byte_level,
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
    ),
    "byte_fallback": (build_byte_fallback, {}),
    "byte_fallback_as_llama": (build_byte_fallback, {"tokenizer_class": "LlamaTokenizer"}),
    "byte_fallback_as_gemma": (build_byte_fallback, {"tokenizer_class": "GemmaTokenizer"}),
    "unigram": (build_unigram, {"clean_up_tokenization_spaces": True}),
    "word_piece": (build_word_piece, {"clean_up_tokenization_spaces": True}),
    "truncating": (build_truncating, {}),
    "extra_tokens": (build_byte_level, {"additional_special_tokens": ["<|end|>"]}),
    "split_special_tokens": (build_byte_level, {"split_special_tokens": True}),
    "sanitize_control_tokens": (build_byte_level, {"sanitize_control_tokens": True}),
}


def save_tokenizer(directory, case):
    """Writes ``TOKENIZER_CASES[case]``, with ``<|user|>`` only in tokenizer_config.json."""
    build_tokenizer, config_fields = TOKENIZER_CASES[case]
    tokenizer = build_tokenizer()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    tokenizer.save(str(directory / "tokenizer.json"))
    user_token = {"content": "<|user|>", "special": True, "normalized": False, "rstrip": True}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "added_tokens_decoder": {tokenizer.get_vocab_size(): user_token},
    }
    (directory / "tokenizer_config.json").write_text(json.dumps(config | config_fields))
    (directory / "config.json").write_text(json.dumps({"model_type": "llama"}))
    return directory
