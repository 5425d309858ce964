"""Refusals and warnings."""


class LayerwiseError(Exception):
    """A refusal. The message names the layer, file or field, and the remedy."""


class CaptureError(LayerwiseError):
    """A call of the model cannot be recorded as a fixed graph. `failed` if the call itself seems to be at fault."""

    def __init__(self, cause: str, failed: bool = False, line: tuple[str, int] | None = None) -> None:
        super().__init__(cause)
        self.failed = failed
        self.line = line  # a file and a number, for a cause that was found after the call and so is in no traceback


class FallbackWarning(UserWarning):
    """A call runs correctly, but not as planned."""


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [""])[0]
