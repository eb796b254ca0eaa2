"""Errors for a file whose content cannot be read."""

from kernmill_solver.common.errors import InputError


class InvalidFileError(InputError):
    """An `InputError` with the code `invalid_file`."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "invalid_file")


class EmptyFileError(InvalidFileError):
    """The file has no rows of data."""

    def __init__(self, message: str = "The file has no rows of data.") -> None:
        super().__init__(message)
