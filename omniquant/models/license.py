"""Reads a model's license from the metadata of its model card."""

from pathlib import Path

from omniquant.utils.hub import HubModel
from omniquant.utils.paths import expand_home

MODEL_CARD_FILE = "README.md"
_LICENSE_KEYS = ("license", "license_name", "license_link")


def read_license_metadata(name_or_path: str | Path) -> dict[str, str]:
    """Returns ``license``, ``license_name`` and ``license_link``, where the model's card has them.

    Args:
        name_or_path: A model directory, or a Hub name, whose card is downloaded.

    Returns:
        An empty dictionary if the card is missing, malformed or unreachable.
    """
    from huggingface_hub import metadata_load

    directory = expand_home(name_or_path)
    try:
        if hub_model := HubModel.from_argument(name_or_path):
            directory = hub_model.download([MODEL_CARD_FILE])
        metadata = metadata_load(directory / MODEL_CARD_FILE) or {}
    except Exception:  # huggingface_hub also raises the errors of its YAML library.
        return {}
    # The Hub also accepts a list that holds one license.
    values = {key: metadata.get(key) for key in _LICENSE_KEYS}
    values = {
        key: value[0] if isinstance(value, list) and len(value) == 1 else value
        for key, value in values.items()
    }
    return {key: value for key, value in values.items() if isinstance(value, str) and value}
