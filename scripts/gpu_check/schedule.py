"""The stages of the check, in order of importance."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from scripts.gpu_check.manifest import BundleManifest

SANITIZER = "compute-sanitizer"
HUMMING_BASELINES = {f"w{bits}g128": f"humming-w{bits}" for bits in (4, 3, 2)}
"""The baseline of the same width, by scheme."""
TORCH_STAGES = ("peer", "timeline", "calibration")

_PREFERRED_SCHEME = "w3g128"


@dataclass(frozen=True)
class Stage:
    """One process of the check. The words of ``command`` are arguments of stages.py."""

    command: str
    sanitizer_tool: str | None = None

    @property
    def name(self) -> str:
        """The stage's key in gpu_check.json."""
        tool = self.sanitizer_tool
        return f"sanitizer {tool} {self.command}" if tool else self.command

    @property
    def wrapper(self) -> list[str]:
        """The command that runs Python, if any."""
        flags = [f"--tool={self.sanitizer_tool}", "--error-exitcode=1", "--report-api-errors=no"]
        return [SANITIZER, *flags] if self.sanitizer_tool else []


def sort_schemes(names: Iterable[str]) -> list[str]:
    """Returns the scheme ``names`` in the order of the later stages."""
    return sorted(names, key=lambda name: (name != _PREFERRED_SCHEME, name == "fp16"))


def list_first_stages(manifest: BundleManifest) -> list[Stage]:
    """Returns the stages that give correctness, and the decode speed of every scheme."""
    return [Stage("edges"), Stage("model"), *(Stage(f"decode {name}") for name in manifest.schemes)]


def list_later_stages(manifest: BundleManifest, sanitize: bool) -> Iterator[Stage]:
    """Yields every kind of measurement for one scheme, and then those for the other schemes."""
    schemes = sort_schemes(manifest.schemes)

    def list_model_stages(scheme: str) -> Iterator[Stage]:
        yield from (Stage(f"context {length} {scheme}") for length in manifest.context_lengths)
        if manifest.second_shape:
            yield Stage(f"shape {manifest.second_shape} {scheme}")

    def list_humming_stages(scheme: str) -> Iterator[Stage]:
        if scheme in HUMMING_BASELINES:
            yield Stage(f"peer {HUMMING_BASELINES[scheme]}")

    for scheme in schemes[:1]:
        yield from (Stage(f"matrices {scheme}"), Stage(f"timeline {scheme}"))
        yield from list_model_stages(scheme)
        yield from list_humming_stages(scheme)
    yield Stage("peer cublas")
    if sanitize:
        yield from (Stage("edges", "memcheck"), Stage("model", "memcheck"))
    if manifest.calibration:
        yield Stage("calibration")
    for scheme in schemes[1:]:
        yield Stage(f"matrices {scheme}")
        yield from list_humming_stages(scheme)
    for scheme in schemes[1:]:
        yield from list_model_stages(scheme)
    if sanitize:
        yield from (Stage("edges", "racecheck"), Stage("model", "racecheck"))
    yield from (Stage("peer tinygemm"), Stage("peer gemlite"))
