"""The tuning database: kernel configurations by SM version and matrix shape.

The packaged ``cards.json`` describes a typical GPU of each SM version. ``omniquant tune`` writes
the user's results to a file of the same format in the cache directory. A shape that is in neither
file gets a heuristic configuration for the GPU's SM count and shared memory.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from itertools import count, takewhile
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from tvm_schedules.cache_directory import get_cache_directory
from tvm_schedules.cuda.config import KernelConfig, derive_default_config
from tvm_schedules.cuda.gpu import Gpu
from tvm_schedules.ops.linear import LinearOp

_PACKAGED_DATABASE = Path(__file__).with_name("cards.json")


class TuningDatabaseError(OSError):
    """The tuning database at ``path`` is malformed or has an invalid configuration."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(
            f"Tuning database {path} is invalid ({reason}); delete it and rerun `omniquant tune`."
        )


@dataclass(frozen=True)
class GpuEntry:
    """The database entry of one SM version. The field names are the JSON keys."""

    card: str
    """The device name."""
    multiprocessors: int
    """The SM count."""
    shapes: Mapping[str, KernelConfig]
    """The tuned configurations, by ``format_shape_key``."""


_DATABASE_SCHEMA = TypeAdapter(dict[str, GpuEntry])


def format_shape_key(op: LinearOp) -> str:
    """Returns the database key of ``op``, such as ``w3g128_22016x4096_gated``."""
    matrix = op.matrix
    suffix = ("_gated" if op.gate else "") + ("_permuted" if matrix.is_permuted else "")
    return f"w{matrix.bits}g{matrix.group_size}_{matrix.rows}x{matrix.columns}{suffix}"


def get_user_database_path() -> Path:
    """Returns the path of the user's tuning database, which may not exist."""
    return get_cache_directory() / _PACKAGED_DATABASE.name


def read_user_database_bytes() -> bytes:
    """Returns the contents of the user's tuning database, or no bytes if there is none.

    The cache keys of compiled libraries include them, so that tuning invalidates those libraries.
    """
    return get_user_database_path().read_bytes() if get_user_database_path().is_file() else b""


def find_gpu(sm_version: int) -> Gpu:
    """Returns the GPU to compile for, where ``sm_version`` is 80 for sm_80.

    That is this host's first GPU of that version. Without one, it is the GPU in the user's or else
    the packaged database, where an unknown version gets the SM count of the next older one.
    """
    # The build cache imports this module, and needs no TVM.
    from tvm_schedules.versions import tvm_core

    devices = takewhile(lambda device: device.exist, map(tvm_core.cuda, count()))
    for gpu in map(Gpu.from_device, devices):
        if gpu.sm_version == sm_version:
            return gpu
    entries = _read_database(_PACKAGED_DATABASE) | _read_database(get_user_database_path())
    keys = (f"sm_{version}" for version in range(sm_version, 0, -1))
    entry = next((entries[key] for key in keys if key in entries), entries["sm_80"])
    return Gpu(sm_version, entry.multiprocessors)


def get_kernel_config(op: LinearOp, sm_version: int) -> KernelConfig:
    """Returns the user's, the packaged or else the heuristic configuration of ``op``.

    Raises:
        TuningDatabaseError: A database is malformed, or its configuration is invalid for ``op``.
    """
    key = format_shape_key(op)
    for path in (get_user_database_path(), _PACKAGED_DATABASE):
        entry = _read_database(path).get(f"sm_{sm_version}")
        if entry and (config := entry.shapes.get(key)):
            if not config.is_valid_for(op):
                raise TuningDatabaseError(
                    path, f"the configuration of {key} is outside the kernel limits"
                )
            return config
    return derive_default_config(op, find_gpu(sm_version))


def format_updated_database(sm_version: int, entry: GpuEntry, path: Path) -> str:
    """Returns the JSON text of the database at ``path``, if any, with ``entry`` merged in.

    Shapes that were tuned on a different device of the same ``sm_version`` are discarded.

    Raises:
        TuningDatabaseError: The existing database is malformed.
    """
    key, database = f"sm_{sm_version}", _read_database(path)
    if key in database and database[key].card == entry.card:
        entry = replace(entry, shapes={**database[key].shapes, **entry.shapes})
    values = {name: asdict(value) for name, value in (database | {key: entry}).items()}
    return json.dumps(values, indent=2, sort_keys=True) + "\n"


def _read_database(path: Path) -> dict[str, GpuEntry]:
    if not path.is_file():
        return {}
    try:
        return _DATABASE_SCHEMA.validate_json(path.read_bytes())
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "top level"
        raise TuningDatabaseError(path, f"{location}: {first_error['msg']}") from None
