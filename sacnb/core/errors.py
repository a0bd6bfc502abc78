"""What sacnb raises on purpose. Each message is written for the user and needs no traceback."""


class SacnbError(ValueError):
    """The base of every expected failure."""


class InputError(SacnbError):
    """A file or a value cannot be used."""


class RefusedError(SacnbError):
    """An optimization, or a combination of them, cannot run here."""


class NotFiniteError(SacnbError):
    """Training has met, or would meet, NaN or infinity."""


class SacnbWarning(UserWarning):
    """Work goes on, but the user should know."""


def describe(error: BaseException) -> str:
    """One readable message; unexpected errors keep their type."""
    return str(error) if isinstance(error, SacnbError) else f"{type(error).__name__}: {error}"
