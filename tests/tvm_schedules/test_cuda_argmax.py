"""Greedy token selection on the emulator, against NumPy."""

import numpy as np
import pytest

from tests.emulation import THREAD_ORDERS, EmulatedProgram
from tvm_schedules.cuda.argmax import Argmax
from tvm_schedules.testing.cases import A100

# More than one iteration of the kernel's loop, and no multiple of its thread count.
VOCAB_SIZE = 9001


@pytest.fixture(scope="module")
def program():
    return EmulatedProgram(Argmax(VOCAB_SIZE).build_function(A100))


@pytest.mark.parametrize("order", THREAD_ORDERS)
@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({0: -0.5}, 0),
        ({9000: 1.0, 3: -np.inf}, 9000),
        ({8200: 2.0, 1030: 2.0, 2049: 2.0}, 1030),
        ({70: -0.0, 80: 0.0}, 70),
        ({5: np.inf}, -1),
        ({8999: np.nan, 4: 3.0}, -1),
        ({17: -np.nan}, -1),
        (dict.fromkeys(range(VOCAB_SIZE), -np.inf), -1),
    ],
)
def test_argmax_returns_first_maximum_or_minus_one_if_not_finite(program, order, changes, expected):
    logits = -1 - np.random.default_rng(0).random((1, 1, VOCAB_SIZE), np.float32)
    logits[0, 0, list(changes)] = list(changes.values())
    token_id = np.full(1, -7, np.int32)
    program.run(logits, token_id, order=order)
    assert token_id[0] == expected
