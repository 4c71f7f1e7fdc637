"""Renders the model card. ``report`` contributes the section on quality, which ``push`` keeps."""

from collections import Counter
from statistics import fmean
from typing import Any

import jinja2
from huggingface_hub import ModelCardData

from omniquant.checkpoint import Checkpoint
from omniquant.checkpoint.served_size import count_weight_bytes, list_fused_matrices
from omniquant.compiler.support import is_deployable
from omniquant.models.hub import could_be_hub_name
from omniquant.models.license import MODEL_CARD_FILE, read_license_metadata
from omniquant.publishing.checksummed_files import has_valid_checksum
from omniquant.publishing.loaders import get_transformers_support, get_vllm_support
from omniquant.publishing.markdown import escape_markdown
from omniquant.publishing.package import ModelPackage
from omniquant.scheme import MixedScheme
from omniquant.utils.paths import get_public_name
from omniquant.utils.sizes import format_size

_SECTION_END = "<!-- end of evaluation -->"


def render_card(
    package: ModelPackage,
    evaluation_section: str = "",
    repo_id: str | None = None,
    license_metadata: dict[str, str] | None = None,
) -> str:
    """Returns the Markdown model card of ``package``.

    Args:
        package: The checkpoint or converted model.
        evaluation_section: The result of ``mark_evaluation_section`` or
            ``read_evaluation_section``.
        repo_id: The valid Hub name that the commands download. With None, they use the current
            directory.
        license_metadata: The card's license fields. Defaults to ``find_license_metadata``.
    """
    architecture, scheme = package.architecture, package.scheme
    if license_metadata is None:
        license_metadata = find_license_metadata(package)
    runs_in_mlc_llm = is_deployable(architecture, scheme, for_mlc_llm=True)
    directory = repo_id.rpartition("/")[2] if repo_id else "."
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["escape_markdown"] = escape_markdown
    card = environment.get_template("card.md.jinja").render(
        package=package,
        front_matter=_format_front_matter(package, license_metadata, runs_in_mlc_llm),
        title=directory if repo_id else get_public_name(package.directory),
        download_size=format_size(package.size_bytes),
        served_size=format_size(count_weight_bytes(architecture, scheme)),
        bit_widths=_format_bit_widths(package),
        license=license_metadata,
        license_files=package.license_files,
        repo_id=repo_id,
        directory=directory,
        mlc_directory=f"{directory}-MLC" if repo_id else "mlc",
        is_deployable=is_deployable(architecture, scheme),
        runs_in_mlc_llm=runs_in_mlc_llm,
        has_chat_template=package.has_chat_template,
        transformers_support=get_transformers_support(architecture, scheme),
        vllm_support=get_vllm_support(architecture, scheme),
        evaluation_section=evaluation_section,
    )
    return card.rstrip()


def find_license_metadata(package: ModelPackage) -> dict[str, str]:
    """Returns the license in the manifest, or else the one that the base model has on the Hub."""
    manifest = package.manifest
    if manifest.license or not could_be_hub_name(manifest.model):
        return manifest.license
    return read_license_metadata(manifest.model_reference)


def mark_evaluation_section(checkpoint: Checkpoint, markdown: str) -> str:
    """Encloses ``markdown`` in comments that tie it to the weights of ``checkpoint``."""
    return f"{_format_section_start(checkpoint)}\n\n{markdown.strip()}\n\n{_SECTION_END}"


def read_evaluation_section(checkpoint: Checkpoint) -> str:
    """Returns the section that ``report`` wrote for ``checkpoint``, or ``""``.

    The section of an edited card, or of a card that describes other weights, is not returned.
    """
    path = checkpoint.path / MODEL_CARD_FILE
    if not path.is_file() or not has_valid_checksum(content := path.read_bytes()):
        return ""
    _, start, rest = content.decode().partition(_format_section_start(checkpoint))
    body, end, _ = rest.rpartition(_SECTION_END)
    return start + body + end


def _format_bit_widths(package: ModelPackage) -> str:
    """Returns text such as "3-bit weights", for the matrices in the blocks."""
    if not isinstance(scheme := package.scheme, MixedScheme):
        return f"{scheme.bits}-bit weights"
    weight_counts = Counter[int]()
    for matrix in list_fused_matrices(package.architecture):
        if matrix.block_index is not None and (layer_format := matrix.get_format(scheme)):
            weight_counts[layer_format.bits] += matrix.out_features * matrix.in_features
    mean_bits = fmean(weight_counts.keys(), weight_counts.values())
    return f"{mean_bits:.2f} bits per weight on average"


def _format_section_start(checkpoint: Checkpoint) -> str:
    return f"<!-- evaluation of {checkpoint.fingerprint} -->"


def _format_front_matter(
    package: ModelPackage, license_metadata: dict[str, str], runs_in_mlc_llm: bool
) -> str:
    metadata: dict[str, Any] = {}
    if could_be_hub_name(package.manifest.model):
        metadata |= {"base_model": package.manifest.model, "base_model_relation": "quantized"}
    tags = ["omniquant", "mlc-llm"] if runs_in_mlc_llm else ["omniquant"]
    metadata |= license_metadata
    metadata |= {
        "library_name": "mlc-llm" if package.is_converted else "transformers",
        "pipeline_tag": "text-generation",
        "tags": tags if package.is_converted else [*tags, "compressed-tensors"],
    }
    return f"---\n{ModelCardData(**metadata).to_yaml()}\n---"
