"""``omniquant doctor``."""

import typer

import omniquant


def doctor() -> None:
    """Check the installed versions, the MLC-LLM plugin and one kernel on each device."""
    failed = False
    # Not print_table: the checks are slow, so each result is printed as soon as it is known.
    for check in omniquant.doctor():
        typer.echo(f"{check.status:<7} {check.subject:<19} {check.detail}")
        failed |= check.status == "failed"
    raise typer.Exit(int(failed))
