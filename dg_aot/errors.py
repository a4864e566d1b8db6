"""The exceptions that dg_aot raises."""


class Error(Exception):
    """The base of every error from dg_aot."""


class InputValueError(Error, ValueError):
    """An argument or a setting has a value that cannot work."""


class RoutingError(InputValueError):
    """Offsets, counts or expert numbers are out of range. On a GPU, a later call raises it."""


class InputTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class TableError(Error, ValueError):
    """A shape table or a tuned table cannot be read."""


class CompileError(Error, RuntimeError):
    """A compiler is missing, or rejected a kernel."""


class DriverError(Error, RuntimeError):
    """The GPU or its driver is unsupported, or refused a call."""


class BundleError(Error, RuntimeError):
    """The kernels that come with the package are missing or damaged."""


class UnsupportedError(Error, NotImplementedError):
    """The call asks for something that dg_aot does not do."""


class MissError(Error, LookupError):
    """A shape is outside the table, and `DG_AOT_ON_MISS=error` forbids serving it."""
