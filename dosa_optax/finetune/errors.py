"""The errors that end the command in a message, with no traceback."""


class InputError(ValueError):
    """An option or a file that the user can put right."""


class Stopped(Exception):
    """A signal ended the run, after it had saved."""

    def __init__(self, signal: int, step: int) -> None:
        super().__init__(f"Stopped and saved at step {step:,}. Repeat the command to resume.")
        self.signal = signal


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
