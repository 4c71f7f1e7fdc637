"""Chooses the conversation template that ``gen_config`` writes into ``mlc-chat-config.json``."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlc_llm.conversation_template import ConvTemplateRegistry
from mlc_llm.protocol.conversation_protocol import Conversation, MessagePlaceholders

from mlc_plugin.conv_template_derivation import derive_conv_templates, find_end_of_turn, render_text
from omniquant.compiler.mlc_artifacts import AUTO_TEMPLATE, PLAIN_TEXT_TEMPLATE
from omniquant.errors import OmniQuantError
from omniquant.models.chat_template import Message, PromptEncoder, read_config_stop_ids
from omniquant.models.hub import read_config

_Comparator = Callable[[Conversation], dict[str, bool]]

_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": "What is the capital of France?"}
_ANSWER = {"role": "assistant", "content": "It is Paris."}
_REASONED_ANSWER = {"role": "assistant", "content": "<think>\nEasy.\n</think>It is Paris."}
_FOLLOW_UP = {"role": "user", "content": "And of Spain?"}
# Templates are ranked by agreement in this order. A misplaced system message is worse than an
# added one.
_TEST_CONVERSATIONS = {
    "with a system message": [_SYSTEM, _QUESTION],
    "without a system message": [_QUESTION],
    "in later turns without a system message": [_QUESTION, _ANSWER, _FOLLOW_UP],
    "in later turns with a system message": [_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP],
    "after a reply with reasoning": [_QUESTION, _REASONED_ANSWER, _FOLLOW_UP],
    "after a system message and reasoning": [_SYSTEM, _QUESTION, _REASONED_ANSWER, _FOLLOW_UP],
}


def load_prompt_encoder(model_directory: Path, template_name: str) -> PromptEncoder | None:
    """Returns the model's encoder, or None if the template is named and needs no tokenizer."""
    if template_name != AUTO_TEMPLATE and not (model_directory / "tokenizer.json").is_file():
        return None  # MLC-LLM converts other tokenizer formats itself.
    return PromptEncoder(model_directory)


def resolve_conv_template(
    model_directory: Path, encoder: PromptEncoder | None, name: str
) -> tuple[dict[str, Any], str]:
    """Returns the JSON of a conversation template, and a one-line remark for the user.

    The template stops on the model's own stop tokens. A registered template has the token ids of
    one model only: ``chatml`` stops on 2, which is "#" to Qwen.

    Args:
        model_directory: Holds the model's tokenizer, chat template and configs.
        encoder: The result of ``load_prompt_encoder``.
        name: A template that MLC-LLM registers. "auto" selects the one that gives the token ids
            of the model's chat template, and derives one where none does.

    Raises:
        OmniQuantError: ``name`` is unknown, or MLC-LLM cannot express the model's chat template.
    """
    if encoder is None:
        template_json = _to_json(_get_registered(name), read_config_stop_ids(model_directory))
        return template_json, f"The template {name} is not checked without a tokenizer.json."
    is_auto = name == AUTO_TEMPLATE
    if encoder.has_chat_template:
        compare = _make_comparator(encoder)
        template = (
            _select_template(encoder, model_directory, compare)
            if is_auto
            else _get_registered(name)
        )
        remark = _describe_agreement(template, compare(template), is_auto)
    elif is_auto:
        prefix = {"system_prefix_token_ids": encoder.tokenizer.encode("").ids}
        template = _get_registered(PLAIN_TEXT_TEMPLATE).model_copy(update=prefix)
        remark = "The model has no chat template, so it continues plain text."
    else:
        template = _get_registered(name)
        remark = f"The model has no chat template to compare the template {name} with."

    template_json = _to_json(template, {*encoder.stop_ids, find_end_of_turn(encoder)})
    if is_auto:  # Another model's stop strings would end a reply that only quotes them.
        template_json["stop_str"] = []
    return template_json, remark


def _to_json(template: Conversation, stop_ids: Iterable[int | None]) -> dict[str, Any]:
    """The template keeps its own stop tokens only if the model names none, as a preset does."""
    stop_token_ids = sorted(token_id for token_id in stop_ids if token_id is not None)
    return template.to_json_dict() | {"stop_token_ids": stop_token_ids or template.stop_token_ids}


def _get_registered(name: str) -> Conversation:
    if (template := ConvTemplateRegistry.get_conv_template(name)) is None:
        raise OmniQuantError(
            f"MLC-LLM has no conversation template {name!r}; pass --conv-template {AUTO_TEMPLATE}."
        )
    return template


def _select_template(
    encoder: PromptEncoder, model_directory: Path, compare: _Comparator
) -> Conversation:
    """Returns the candidate that agrees best. On a tie, a registered template wins."""
    model_type = read_config(model_directory).get("model_type")
    candidates = [
        *_list_registered(encoder, model_type),
        *derive_conv_templates(encoder),
    ]
    best = max(candidates, key=lambda template: [*compare(template).values()])
    if not any(compare(best).values()):
        raise OmniQuantError(
            "No conversation template of MLC-LLM can give the token ids of the chat template in "
            f"{model_directory}; name the closest one with --conv-template."
        )
    return best


def _list_registered(encoder: PromptEncoder, model_type: object) -> Iterator[Conversation]:
    """Yields the registered templates with the model's default system message filled in."""
    text = render_text(encoder, [_QUESTION]) or ""
    names = ConvTemplateRegistry._conv_templates
    for name in sorted(names, key=lambda name: (name != model_type, name)):
        template = _get_registered(name)
        prefix, _, suffix = template.system_template.partition(MessagePlaceholders.SYSTEM.value)
        if prefix and suffix and prefix in text:
            message = text.partition(prefix)[2].partition(suffix)[0]
            if _QUESTION["content"] not in message:
                template = template.model_copy(update={"system_message": message})
        yield template


def _make_comparator(encoder: PromptEncoder) -> _Comparator:
    """Returns a function that says where a template gives the chat template's token ids.

    Its result has an entry for each test conversation that the chat template accepts.
    """
    expected = {
        case: encoder.encode(messages)
        for case, messages in _TEST_CONVERSATIONS.items()
        # Some chat templates reject a system message, and some drop it.
        if messages[0]["content"] in (render_text(encoder, messages) or "")
    }
    return lambda template: {
        case: _encode_actual(template, encoder, _TEST_CONVERSATIONS[case]) == ids
        for case, ids in expected.items()
    }


def _encode_actual(
    template: Conversation, encoder: PromptEncoder, messages: Sequence[Message]
) -> list[int]:
    """Returns the token ids that MLC-LLM's engine makes of ``messages``."""
    turns: list[tuple[str, str | None]] = [(turn["role"], turn["content"]) for turn in messages]
    system_message = turns.pop(0)[1] if turns[0][0] == "system" else template.system_message
    conversation = template.model_copy(
        update={"system_message": system_message, "messages": [*turns, ("assistant", None)]}
    )
    ids = encoder.tokenizer.encode(conversation.as_prompt()[0], add_special_tokens=False).ids
    return (template.system_prefix_token_ids or []) + ids


def _describe_agreement(template: Conversation, agreement: dict[str, bool], is_auto: bool) -> str:
    subject = f"The template {template.name}"
    if not agreement:
        return f"{subject} is not checked: the model's chat template rejects every test prompt."
    if all(agreement.values()):
        return f"{subject} gives the token ids of the model's chat template."
    first_mismatch = next(case for case, agrees in agreement.items() if not agrees)
    hint = (
        "`mlc_llm serve` renders the chat template itself"
        if is_auto
        else f"try --conv-template {AUTO_TEMPLATE}"
    )
    return f"{subject} differs from the model's chat template {first_mismatch}; {hint}."
