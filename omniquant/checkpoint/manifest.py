"""``omniquant.json``: how a checkpoint was made, and the checksums of its files."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

from omniquant.errors import OmniQuantError
from omniquant.scheme import Scheme

FORMAT_VERSION = 2
"""The newest format version. A checkpoint states the oldest one whose readers can read it, and
readers ignore unknown fields. Version 2 adds mixed schemes."""
REPACKED = "repacked"
"""The value of ``recipe`` in a checkpoint whose weights another program quantized."""

CLIP_PERCENT_RANGE = (20, 120)
"""The bounds to which ``BlockSummary`` clamps clip ratios, in percent."""

# Path separators are excluded, so that a manifest cannot refer to a file outside its directory.
FileName = Annotated[str, StringConstraints(pattern=r"^\w[\w.-]*$")]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class FileRecord(_Record):
    """The size in bytes and the checksum of one file."""

    size: int
    sha256: str


class DataRecord(_Record):
    """The calibration text."""

    source: str
    samples: int
    seq_len: int
    sha256: str
    """The checksum of the token ids."""


class ScaleSummary(_Record):
    """The distribution of a set of per-channel scales."""

    minimum: float
    median: float
    maximum: float


class BlockSummary(_Record):
    """The weight clipping and the equivalent transformation (LET) of one block.

    A weight group's clip ratio is its quantization range, ``scale * (2**bits - 1)``, divided by the
    range of its full-precision weights after LET. It is 1 without clipping, and can exceed 1 if the
    scales are trained. The experts of a block are pooled, under names without the expert index.
    """

    clip_ratio_histogram: dict[int, int]
    """The number of weight groups by clip ratio, rounded to a percent. Empty bins are omitted."""
    mean_clip_ratios: dict[str, float]
    """By linear layer, such as ``self_attn.q_proj``."""
    let_scales: dict[str, ScaleSummary]
    """By entry of the recipe's ``transform_sites``; empty if the block has no LET."""


class BlockRecord(_Record):
    """The calibration results of one block, before any distillation."""

    errors: dict[str, float]
    """The relative squared error of the block's output on the validation samples, by stage."""
    kept: str
    """The stage whose result is stored."""
    peak_activation: float
    """The absmax of all activations of the quantized block, including the residual stream."""
    idle_experts: list[int] = []
    """The indices of the experts to which no calibration token was routed."""
    summary: BlockSummary | None = None
    """Describes the result of the stage ``kept``. None if the producer did not record it."""


class DistillationRecord(_Record):
    """The mean KL divergence from the full-precision model on the validation samples."""

    before: float
    after: float


class Provenance(_Record):
    """The inputs from which a checkpoint was made."""

    model: str
    """A Hub name without a revision, or the name of a directory."""
    model_revision: str | None = None
    """The commit of a Hub model."""
    base_model: str | None = None
    """The model into which ``model`` was merged, if ``model`` is only an adapter."""
    license: dict[str, str] = {}
    """The license fields of the source model's card."""
    model_sha256: str | None = None
    """The checksum of the full-precision model's weights, config and tokenizer."""
    recipe: str
    settings: dict[str, Any]
    """All fields of the resolved recipe."""
    overrides: dict[str, Any] = {}
    """The settings that were given with ``--set``."""
    max_size: int | None = None
    """The ``--max-size`` in bytes within which the formats of a mixed scheme were selected."""
    seed: int
    data: DataRecord | None
    """None for a recipe that needs no data."""

    @property
    def model_reference(self) -> str:
        """``model``, followed by ``@`` and the commit if it is a Hub model."""
        return "@".join(filter(None, (self.model, self.model_revision)))


class Manifest(Provenance):
    """The contents of ``omniquant.json``. The field names are the file's keys."""

    format_version: int = Field(ge=1)
    producer: str
    scheme: str
    table_bits: int | None = Field(ge=1, le=8)
    """The bit width of the embedding; None if it is not quantized."""
    layer_formats: dict[str, str] | None = None
    """The result of ``Scheme.dump_layer_formats``: None unless the scheme is mixed."""
    blocks: list[BlockRecord]
    distillation: DistillationRecord | None = None
    peak_activation: float | None
    """The absmax over all blocks, the final norm and the logits. None if repacked."""
    files: dict[FileName, FileRecord]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Parses the manifest at ``path``.

        Raises:
            OmniQuantError: The file is damaged, or has a newer format version.
        """
        try:
            fields = json.loads(path.read_bytes())
            # A newer version may have other fields, so check the version before validating.
            version = fields["format_version"]
            is_newer = version > FORMAT_VERSION
        except (ValueError, KeyError, TypeError):
            raise OmniQuantError(f"{path} is damaged; copy or quantize the model again.") from None
        if is_newer:
            raise OmniQuantError(
                f"{path} has format version {version}, but this release reads only up to "
                f"{FORMAT_VERSION}; upgrade omniquant-mlc."
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise OmniQuantError(
                f"{path} is damaged at {field!r}; copy or quantize the model again."
            ) from None

    def parse_scheme(self) -> Scheme:
        """Returns the checkpoint's scheme, with the formats of a mixed one."""
        return Scheme.parse(self.scheme, self.layer_formats)


def compute_file_record(path: Path) -> FileRecord:
    """Returns the size and the SHA-256 checksum of the file at ``path``."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    return FileRecord(size=path.stat().st_size, sha256=digest.hexdigest())


def matches_file_record(path: Path, record: FileRecord) -> bool:
    """Returns whether ``path`` is a file with the size and the checksum in ``record``."""
    return path.is_file() and compute_file_record(path) == record
