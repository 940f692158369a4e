"""Errors that are reported as a message, never as a traceback of xcheck's own."""


class XcheckError(Exception):
    """Bad input, or a side that cannot be run. The text names the cause and is shown as it is."""
