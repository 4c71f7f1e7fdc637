"""Builds an lm-evaluation-harness task from a JSON Lines file of examples."""

import logging
from pathlib import Path
from typing import Annotated, Any, Self

from datasets import Dataset
from pydantic import BaseModel, Field, StringConstraints, ValidationError, model_validator

from omniquant.errors import OmniQuantError
from omniquant.text.files import read_json_records

_NonEmptyText = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_SCHEMA_HINT = (
    "each needs the fields query, choices and gold (the zero-based index of the correct choice), "
    "or context and continuation"
)

# For every `custom_dataset`, the harness logs a hint about --metadata, a flag of its own CLI.
logging.getLogger("lm_eval.api.task").addFilter(
    lambda record: "--metadata" not in record.getMessage()
)


class _MultipleChoiceExample(BaseModel):
    query: _NonEmptyText
    choices: list[_NonEmptyText] = Field(min_length=2)
    gold: int = Field(ge=0)

    @model_validator(mode="after")
    def _validate_gold_index(self) -> Self:
        if self.gold >= len(self.choices):
            raise ValueError(f"gold is {self.gold}, but there are {len(self.choices)} choices")
        return self


class _CompletionExample(BaseModel):
    context: _NonEmptyText
    continuation: _NonEmptyText


# The values are functions, because the harness would parse some strings as templates or numbers.
_TASK_SETTINGS: dict[type[BaseModel], dict[str, Any]] = {
    _MultipleChoiceExample: {
        "output_type": "multiple_choice",
        "doc_to_text": lambda example: example["query"],
        "doc_to_choice": lambda example: example["choices"],
        "doc_to_target": lambda example: example["gold"],
    },
    _CompletionExample: {
        "output_type": "loglikelihood",
        "doc_to_text": lambda example: example["context"],
        "doc_to_target": lambda example: example["continuation"],
        "target_delimiter": "",
    },
}


def build_task_config(path: Path, chat_template: bool = False) -> dict[str, Any]:
    """Returns a harness task configuration for the examples in the file ``path``.

    The first record determines the task type: completion if it has a ``continuation`` field,
    and otherwise multiple choice. With ``chat_template``, an answer starts the assistant's turn,
    so no space precedes it.

    Raises:
        OmniQuantError: The file is empty, or a record does not match the schema.
    """
    records = list(read_json_records(path))
    if not records:
        raise OmniQuantError(f"{path} contains no examples; {_SCHEMA_HINT}.")
    first_record, _ = records[0]
    is_completion = isinstance(first_record, dict) and "continuation" in first_record
    schema = _CompletionExample if is_completion else _MultipleChoiceExample
    examples = [_parse_example(schema, record, location) for record, location in records]
    if is_completion and not chat_template:  # The harness adds the space only to choices.
        for example in examples:
            example["continuation"] = f" {example['continuation']}"
    return {
        "task": path.stem,
        "custom_dataset": lambda **_: {"test": Dataset.from_list(examples)},
        "test_split": "test",
        **_TASK_SETTINGS[schema],
    }


def _parse_example(schema: type[BaseModel], record: object, location: str) -> dict[str, Any]:
    try:
        return schema.model_validate(record).model_dump()
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = ": ".join([*map(str, first_error["loc"][:1]), first_error["msg"]])
        raise OmniQuantError(
            f"{location} is not a valid example ({cause}); {_SCHEMA_HINT}."
        ) from None
