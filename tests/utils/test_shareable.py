"""Shareable files contain no local path, and everything else in them is unchanged."""

import html
import json
import random

import pytest

from omniquant.utils.paths import get_public_name
from omniquant.utils.shareable import remove_local_paths, write_shareable_file


def test_remove_local_paths_keeps_only_base_name_in_any_context(tmp_path):
    generator = random.Random(0)
    contexts = ["{}", "--data {} -o x", "`{}`", '<td title="{}">', "({})", "file://{}", "a:{}\nb"]
    escapes = [str, html.escape, lambda text: text.replace("_", r"\_")]
    for _ in range(100):
        names = generator.choices(["acme corp", "a_b", "R&D", "été", "v1.2"], k=3)
        directory = tmp_path.joinpath(*names)
        directory.mkdir(parents=True, exist_ok=True)
        path = generator.choice(escapes)(f"{directory}/{generator.choice(['', 'gone/'])}data.jsonl")
        context = generator.choice(contexts)
        expected = context.removeprefix("file://").format("data.jsonl")
        assert remove_local_paths(context.format(path)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://huggingface.co/owner/name/tree/main",
        "<s>a</s></td></tr> 1/2/3 and/or tokens/s",
        "#!/usr/bin/env python > /dev/null",
        "GET /api/v1/users",
        "/" + "a" * 5000 + "/b/c",
    ],
    ids=lambda text: text[:20],
)
def test_remove_local_paths_keeps_other_text(text):
    assert remove_local_paths(text) == text


def test_write_shareable_file_cleans_every_json_field_except_model_text(tmp_path):
    model_text = {
        "eos_token": "/end/of/text",
        "added_tokens_decoder": {"3": {"content": f"{tmp_path}/x"}},
        "chat_template": f"{tmp_path}/{{{{ x }}}}",
        "model": "owner/name@refs/pr/1",
    }
    content = {
        "source": "/other host/client/dataset::validation",
        "nested": [{"base": r"C:\Users\alice\model"}, "~/client/a", "../client/b/"],
        "tokenizer_file": "client/tokenizer.json",
        "command": f"train --data {tmp_path}/c.txt",
    }
    write_shareable_file(tmp_path / "out.json", content | model_text)
    assert json.loads((tmp_path / "out.json").read_text()) == model_text | {
        "source": "dataset::validation",
        "nested": [{"base": "model"}, "a", "b"],
        "tokenizer_file": "tokenizer.json",
        "command": "train --data c.txt",
    }


def test_get_public_name_hides_parent_directories(tmp_path):
    assert get_public_name(f"{tmp_path}/deleted/model") == "model"
    assert get_public_name("owner/name@main") == "owner/name@main"
    snapshot = tmp_path / "models--owner--name" / "snapshots" / ("a" * 40)
    assert get_public_name(snapshot) == f"owner/name@{'a' * 40}"
