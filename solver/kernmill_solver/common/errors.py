"""The exception that every layer raises for invalid input."""


class InputError(ValueError):
    """A file, job spec or row is invalid.

    Parameters
    ----------
    message : str
        Names the invalid line, column or field, and how to correct it.
    code : str, default="invalid_input"
        A stable identifier of the error, for programs.
    field : str or None, default=None
        The path of the invalid field in the job spec, such as ``kernels[0].gamma``.
    """

    def __init__(self, message: str, code: str = "invalid_input", field: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.field = field
