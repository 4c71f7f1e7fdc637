"""``omniquant chat``."""

from typing import Annotated

import typer

from omniquant.cli.options import Device
from omniquant.utils.toolchain import load_tvm_without_torch


def chat(
    model: Annotated[
        str,
        typer.Argument(
            help="A checkpoint, a compiled model directory, or a full-precision model (in fp16)."
        ),
    ],
    prompt: Annotated[
        str | None,
        typer.Option(help="Reply to this prompt and exit. Without it, each input line is a turn."),
    ] = None,
    system: Annotated[
        str | None, typer.Option(help="The system prompt.", show_default="the chat template's")
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help="Maximum number of tokens in a reply.", show_default="512")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(
            help="Sampling temperature; 0 is greedy.",
            show_default="0; 1 with --top-k, --top-p or --min-p",
        ),
    ] = None,
    top_k: Annotated[
        int | None,
        typer.Option(help="Sample from the K most probable tokens; 0 is no limit."),
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(help="Sample from the most probable tokens whose probabilities sum to P."),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(help="Sample from the tokens with at least P times the largest probability."),
    ] = None,
    repetition_penalty: Annotated[
        float | None,
        typer.Option(help="Above 1, penalize the tokens that occur in the conversation."),
    ] = None,
    generation_config: Annotated[
        bool,
        typer.Option(
            "--generation-config",
            help="Take the defaults of the sampling options and --max-tokens from the model's "
            "generation_config.json.",
        ),
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Random seed for sampling.")] = None,
    context: Annotated[
        int | None, typer.Option(help="Context length in tokens.", show_default="4096")
    ] = None,
    device: Device = "auto",
) -> None:
    """Chat with a model on the built-in runtime.

    The first run compiles the model. In a terminal, /help lists the commands.
    """
    load_tvm_without_torch()
    from omniquant.cli.chat_session import ChatSession
    from omniquant.runtime.chat import Conversation

    conversation = Conversation(
        model,
        system=system,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        repetition_penalty=repetition_penalty,
        generation_config=generation_config,
        seed=seed,
        context=context,
        device=device,
    )
    raise typer.Exit(ChatSession(conversation).run(prompt))
