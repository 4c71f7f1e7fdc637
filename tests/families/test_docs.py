"""The table in docs/model-families.md states what the code accepts."""

import re
from pathlib import Path

from omniquant.architecture import Architecture
from omniquant.compiler.support import is_deployable
from omniquant.families import FAMILIES
from omniquant.testing import make_tiny_config
from tests.tiny_models import EDGE_CASE_MODELS, NON_LLAMA_MODELS

PAGE = (Path(__file__).parents[2] / "docs" / "model-families.md").read_text()


def list_code_spans(text):
    return re.findall(r"`(\w+)`", text)


def test_table_matches_the_support_of_each_model_type():
    table = re.search(r"^\| `model_type` .*\n.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)[1]
    rows = [[cell.strip() for cell in line.split("|")[1:5]] for line in table.splitlines()]
    actual = sorted((name, *cells) for names, *cells in rows for name in list_code_spans(names))

    architectures = {model_type: [] for model_type in FAMILIES}
    for model_type, overrides in (EDGE_CASE_MODELS | NON_LLAMA_MODELS).values():
        config = make_tiny_config(model_type, overrides).to_dict()
        architectures[model_type].append(Architecture.from_config(config))

    def describe_support(model_type, for_mlc_llm):
        cases = architectures[model_type]
        return "Yes" if any(is_deployable(c, for_mlc_llm=for_mlc_llm) for c in cases) else "No"

    assert actual == [
        (name, "Yes", describe_support(name, True), describe_support(name, False))
        for name in sorted(FAMILIES)
    ]


def test_page_lists_every_multimodal_type():
    listed = list_code_spans(re.search(r"From a multimodal model \((.*?)\)", PAGE, re.DOTALL)[1])
    assert set(listed) == {row.multimodal.model_type for row in FAMILIES.values() if row.multimodal}
