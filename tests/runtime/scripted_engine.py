"""A stand-in for ``Engine`` that needs no compilation."""

import time
import zlib

import numpy as np

VOCAB_SIZE = 320
STOP_ID = 2


class ScriptedEngine:
    """Its logits are a function of all tokens in the KV cache, and never favor a special token."""

    def __init__(self, step_seconds=0.0):
        self.token_ids, self.step_seconds = [], step_seconds

    @property
    def length(self):
        return len(self.token_ids)

    def truncate(self, length):
        del self.token_ids[length:]

    def compute_next_logits(self, token_ids):
        time.sleep(self.step_seconds)
        self.token_ids += token_ids
        rng = np.random.default_rng(zlib.crc32(repr(self.token_ids).encode()))
        logits = rng.standard_normal(VOCAB_SIZE, np.float32)
        logits[: STOP_ID + 1] = -np.inf
        return logits

    def compute_greedy_token(self, token_ids):
        return int(self.compute_next_logits(token_ids).argmax())
