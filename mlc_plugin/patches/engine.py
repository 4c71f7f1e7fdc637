"""Patches how an engine (``chat``, ``serve`` or ``MLCEngine``) opens models and makes prompts."""

import math
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from mlc_plugin.artifact_checks import check_artifacts
from mlc_plugin.compile_options import TREE_DRAFTS_VARIABLE
from mlc_plugin.patches.wrap import wrap_function
from mlc_plugin.recurrent_engine import configure_recurrent_engine
from omniquant.compiler.context import get_uniform_window
from omniquant.compiler.mlc_artifacts import (
    CHAT_TEMPLATE_KEY,
    SCHEME_KEY,
    parse_omniquant_scheme,
    read_architecture,
    read_library_metadata,
)
from omniquant.errors import OmniQuantError
from omniquant.utils.progress import logger
from omniquant.utils.resources import configure_tvm_threads


def extend(module: ModuleType) -> None:
    """Wraps three functions of ``mlc_llm.serve.engine_base``."""
    wrap_function(module, "_check_engine_config", _check_engine_config)
    wrap_function(module, "_process_model_args", _process_model_args)
    wrap_function(module, "process_chat_completion_request", _process_chat_request)


def _check_engine_config(original: Callable[..., None], **arguments: Any) -> None:
    original(**arguments)
    # The engine sets it too, but only after `_process_model_args`.
    arguments["engine_config"].mode = arguments["mode"]


def _process_chat_request(original: Callable[..., Any], **arguments: Any) -> Any:
    if CHAT_TEMPLATE_KEY in (chat_config := arguments["model_config"]):
        # Imported here, because built-in schemes do not need its dependencies.
        from mlc_plugin.jinja_prompt import render_conversation

        arguments["conv_template"] = render_conversation(
            arguments["request"], chat_config, arguments["conv_template"]
        )
    result = original(**arguments)
    prompt_length = result[3]
    # The engine would stop. A plain-text model without a BOS token adds nothing to a message.
    if prompt_length == 0 and parse_omniquant_scheme(chat_config.get(SCHEME_KEY)):
        from mlc_llm.protocol.error_protocol import BadRequestError

        raise BadRequestError("The prompt has no tokens; send a message that is not empty.")
    return result


def _prepare_tree_drafts(directory: Path, engine_config: Any) -> None:
    """TVM's tree attention has no sliding window, so a uniform one limits the sequence length."""
    # Imported here, so that engines without tree drafts start without the kernel builders.
    from omniquant.compiler.rope import get_attention_shape

    architecture = read_architecture(directory)
    if architecture and (window := get_uniform_window(architecture)):
        architecture = replace(architecture, local_window=None)
        if (engine_config.max_single_sequence_length or math.inf) > window:
            logger.warning(
                f"With spec_tree_width above 1, sequences are limited to the sliding window of "
                f"{window} tokens."
            )
            engine_config.max_single_sequence_length = window
    if architecture and not get_attention_shape(architecture, "float16").supports_builtin_kernels:
        raise OmniQuantError(
            f"TVM's tree attention for speculative decoding does not support "
            f"{architecture.model_type} models; set spec_tree_width to 1."
        )
    # The library reads it at each call of batch_decode.
    os.environ[TREE_DRAFTS_VARIABLE] = "1"


def _check_engine_limits(library: Path, engine_config: Any) -> None:
    """The engine accepts these values, and then overruns a buffer or never admits a request."""
    metadata = read_library_metadata(library)
    for name, limit_name in (
        ("max_num_sequence", "max_batch_size"),
        ("prefill_chunk_size", "prefill_chunk_size"),
    ):
        if (value := getattr(engine_config, name) or 0) > metadata[limit_name]:
            raise OmniQuantError(
                f"{name} is {value}, but {library} was compiled for {metadata[limit_name]}; omit "
                f"--model-lib, or compile with --overrides {limit_name}={value}."
            )
    draft_length = engine_config.spec_draft_length or 0
    if engine_config.speculative_mode != "disable" and draft_length >= (
        engine_config.max_num_sequence or metadata["max_batch_size"]
    ):
        raise OmniQuantError(
            f"spec_draft_length is {draft_length}, which needs a larger batch; set "
            f"max_num_sequence to {draft_length + 1} or more."
        )


def _process_model_args(original: Callable[..., Any], **arguments: Any) -> Any:
    # Not a module-level import: importing MLC-LLM calls `extend`, which must be defined by then.
    from mlc_llm.support.auto_device import device2str

    device_kind = device2str(arguments["device"]).partition(":")[0]
    target_kind = "llvm" if device_kind == "cpu" else device_kind
    # Local models are checked first, because `original` may compile for minutes.
    for model in arguments["models"]:
        if Path(model.model).is_dir():
            check_artifacts(Path(model.model), model.model_lib, target_kind)
    result = original(**arguments)
    model_args = result[0]  # Remote models have been downloaded by now.
    for index, (directory, library) in enumerate(model_args):
        if check_artifacts(Path(directory), library, target_kind):
            if (arguments["engine_config"].spec_tree_width or 1) > 1:
                _prepare_tree_drafts(Path(directory), arguments["engine_config"])
            _check_engine_limits(Path(library), arguments["engine_config"])
            architecture = read_architecture(Path(directory))
            if architecture and architecture.recurrent_layers:
                configure_recurrent_engine(
                    arguments["engine_config"],
                    architecture,
                    read_library_metadata(Path(library))["max_batch_size"],
                    arguments["device"].total_global_memory,
                )
            configure_tvm_threads()
            # dlopen does not search the working directory for a bare name, and MLC-LLM then hangs.
            model_args[index] = (directory, str(Path(library).resolve()))
    return result
