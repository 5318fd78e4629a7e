"""What a prewarm did."""

from dataclasses import dataclass, field, fields

from .._base.errors import CorruptImageError
from .._base.text import redact
from .._source.faults import is_missing

_MOST_NAMED = 10_000


@dataclass
class Report:
    """Counts are of files. In a dry run, `fetched` is what would be fetched."""

    matched: int = 0
    fetched: int = 0
    fetched_bytes: int = 0
    already_cached: int = 0
    total_bytes: int = 0  # only in a dry run: of the files that are cached or would be fetched
    cached_bytes: int = 0  # of those, with the parts of large files
    did_not_fit: int = 0
    not_cacheable: int = 0  # on a local disk or a mount that decrypts, or with use_cache = false
    failed: int = 0
    missing: int = 0  # of the failed
    corrupt: int = 0  # likewise
    failures: dict[str, str] = field(default_factory=dict)  # path: why; the first 10,000
    listed: bool = False  # whether `matched` is final
    seconds: float = 0
    cache_folder: str | None = None

    @property
    def done(self) -> int:
        return self.fetched + self.already_cached + self.did_not_fit + self.not_cacheable + self.failed

    @property
    def complete(self) -> bool:
        return not self.failed and not self.did_not_fit

    def fail(self, path: str, error: Exception) -> None:
        self.failed += 1
        self.missing += is_missing(error)
        self.corrupt += isinstance(error, CorruptImageError)
        self._name({redact(path): str(getattr(error, "strerror", None) or error)})

    def add(self, other: Report) -> None:
        for counter in fields(self):
            if counter.type is int:
                setattr(self, counter.name, getattr(self, counter.name) + getattr(other, counter.name))
        self._name(other.failures)

    def _name(self, failures: dict[str, str]) -> None:
        for path, why in failures.items():
            if len(self.failures) < _MOST_NAMED:
                self.failures[path] = why
