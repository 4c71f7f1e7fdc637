"""``omniquant push``."""

from pathlib import Path
from typing import Annotated

import typer

import omniquant
from omniquant.utils.sizes import format_size


def push(
    model: Annotated[
        Path, typer.Argument(help="A checkpoint, or the output directory of `omniquant deploy`.")
    ],
    repo_id: Annotated[str, typer.Argument(help="The Hub repository, as OWNER/NAME.")],
    public: Annotated[
        bool, typer.Option("--public", help="Make the repository public. The default is private.")
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite", help="Replace another model or an edited card in the repository."
        ),
    ] = False,
    license: Annotated[
        str | None,
        typer.Option(help="A license identifier such as mit.", show_default="the base model's"),
    ] = None,
    checkpoint: Annotated[
        Path | None,
        typer.Option(
            help="The checkpoint that a deployed MODEL came from, for the card's quality figures.",
            show_default="MODEL/checkpoint",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the files and the card, and upload nothing.")
    ] = False,
) -> None:
    """Upload a model and its card to the Hugging Face Hub."""
    upload = omniquant.push(
        model,
        repo_id,
        public=public,
        overwrite=overwrite,
        license=license,
        checkpoint=checkpoint,
        dry_run=dry_run,
    )
    summary = f"{len(upload.files)} files ({format_size(upload.size_bytes)})"
    visibility = "private" if upload.private else "public"
    if dry_run:
        typer.echo(f"Would upload {summary} to {repo_id} ({visibility}):")
        typer.echo("\n".join([*(f"  {name}" for name in upload.files), "", upload.card]))
    else:
        typer.echo(f"Uploaded {summary} to {upload.url} ({visibility})")
