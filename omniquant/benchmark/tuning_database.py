"""Writes tuned kernel configs. Imports no TVM, so the GPU check's main process can use it."""

from pathlib import Path

from omniquant.utils.atomic import write_file_atomically
from tvm_schedules.cuda.config_store import GpuEntry, format_updated_database


def save_gpu_entry(sm_version: int, entry: GpuEntry, path: Path) -> None:
    """Atomically merges ``entry``, for the architecture ``sm_version``, into the file ``path``."""
    text = format_updated_database(sm_version, entry, path)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
