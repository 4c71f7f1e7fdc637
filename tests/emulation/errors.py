"""The emulator's exception type."""


class EmulationError(RuntimeError):
    """A kernel could not be translated or compiled, or it faulted."""
