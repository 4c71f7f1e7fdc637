"""Times an MLC-LLM engine as ``omniquant bench`` times the built-in runtime.

It runs in MLC-LLM's environment, where this project need not be installed.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import psutil
from mlc_llm import MLCEngine
from mlc_llm.serve import EngineConfig
from mlc_llm.support.auto_device import detect_device


def run_benchmark(job: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of a ``Measurement`` except "scheme".

    ``job`` has the fields of a ``Workload``, "model_directory" and "library".
    """
    device, model_directory = detect_device(job["device"]), Path(job["model_directory"])
    on_cpu = device.type == "cpu"

    def get_used_bytes() -> int:
        return int(
            psutil.Process().memory_info().rss if on_cpu else -device.available_global_memory
        )

    # The KV cache is as small as the run allows, and a repeated prompt is prefilled again.
    context_length = job["prompt_tokens"] + job["tokens"] + 16
    config = EngineConfig(max_total_sequence_length=context_length, prefix_cache_mode="disable")
    initial_used_bytes = get_used_bytes()
    engine = MLCEngine(
        str(model_directory),
        device,
        model_lib=job["library"],
        mode="interactive",
        engine_config=config,
    )

    def time_completion(tokens: int) -> float:
        start_time = time.perf_counter()
        response = engine.completions.create(
            prompt=[100 + index % 100 for index in range(job["prompt_tokens"])],
            max_tokens=tokens,
            temperature=0,
            extra_body={"debug_config": {"ignore_eos": True}},
        )
        if response.usage.completion_tokens != tokens:
            raise RuntimeError(f"Expected {tokens} tokens; got {response.usage.completion_tokens}.")
        return time.perf_counter() - start_time

    try:
        time_completion(2)
        # Prefill produces the first token, so one extra token is requested.
        runs = [
            (time_completion(1), time_completion(job["tokens"] + 1)) for _ in range(job["repeats"])
        ]
        running_bytes = get_used_bytes() - initial_used_bytes
    finally:
        engine.terminate()
    prefill_seconds, total_seconds = (
        statistics.median(seconds) for seconds in zip(*runs, strict=True)
    )
    return {
        "device": "cpu" if on_cpu else str(device.device_name),
        "weight_bytes": sum(
            file.stat().st_size for file in model_directory.glob("params_shard_*.bin")
        ),
        "running_bytes": running_bytes,
        "decode_tok_s": job["tokens"] / (total_seconds - prefill_seconds),
        "prefill_tok_s": job["prompt_tokens"] / prefill_seconds,
        "first_token_s": prefill_seconds,
    }


if __name__ == "__main__":
    print(json.dumps(run_benchmark(json.loads(sys.argv[1]))))
