"""Serves the requests of ``omniquant deploy`` and ``doctor``, which never import MLC-LLM."""

import gc

from omniquant.utils.subprocess_rpc import serve_requests
from omniquant.utils.toolchain import load_tvm_without_torch

if __name__ == "__main__":
    gc.set_threshold(100_000)  # As in the command line: the imports allocate many objects.
    load_tvm_without_torch()
    from mlc_plugin import build_steps, diagnostics

    serve_requests(
        diagnostics.check_registration,
        diagnostics.check_versions_tested,
        diagnostics.check_compatibility,
        build_steps.resolve_device,
        build_steps.run_command,
    )
