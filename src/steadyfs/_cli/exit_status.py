"""The commands' exit statuses."""

OK = 0
FAILED = 1
USAGE = 2
CANNOT_RUN = 126  # as in a shell
NOT_FOUND = 127
INTERRUPTED = 130


def of(error: Exception) -> int:
    is_mistake = not isinstance(error, OSError) or isinstance(error, FileNotFoundError | IsADirectoryError)
    return USAGE if is_mistake else FAILED
