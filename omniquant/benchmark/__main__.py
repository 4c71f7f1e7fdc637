"""The entry point of the subprocess that ``bench`` starts for each scheme."""

from typing import Any

from omniquant.utils.subprocess_rpc import serve_requests
from omniquant.utils.toolchain import load_tvm_without_torch


def run_job(job_json: str) -> dict[str, Any]:
    """Runs a serialized ``BenchmarkJob`` and returns the fields of its ``Measurement``."""
    load_tvm_without_torch()
    from omniquant.benchmark.worker import BenchmarkJob, run_benchmark

    return run_benchmark(BenchmarkJob.model_validate_json(job_json)).model_dump()


if __name__ == "__main__":
    serve_requests(run_job)
