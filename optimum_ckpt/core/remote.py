"""Paths in object storage, or in anything else that fsspec reaches.

Backends use them as they use `pathlib.Path`. Every question about a folder is answered from one listing, so
detection costs a few requests. fsspec's own `exists` and `isfile` also answer no when the request fails, which would
silently lose a tokenizer.
"""

import errno
import posixpath
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path, PurePosixPath
from stat import S_IFDIR, S_IFREG
from types import SimpleNamespace
from typing import Any, TypeVar, cast

from .errors import OptionError

Item = TypeVar("Item")
Result = TypeVar("Result")

URL = re.compile(r"([a-z][a-z0-9+.-]+)://(.*)", re.IGNORECASE | re.DOTALL)
CONCURRENT_REQUESTS = 24
HEAD_BYTES = 2048  # parsers look at the start of a file several times
VERSION_KEYS = ("ETag", "etag", "LastModified", "updated", "last_modified", "mtime", "created")


@dataclass(eq=False)
class Store:
    """A file system, and what one call has learnt about it."""

    protocol: str
    root: str  # the key that the user named; we may not be allowed to list above it
    filesystem: Any
    listings: dict[str, dict[str, dict[str, Any]]] = field(default_factory=dict)

    def fetch(self, key: str, start: int, stop: int) -> bytes:
        options = {} if self.filesystem.async_impl else {"cache_type": "none"}  # the others would read ahead
        return self.filesystem.cat_file(key, start=start, end=stop, **options)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Store, (self.protocol, self.root, self.filesystem)


@contextmanager
def requesting(path: object) -> Iterator[None]:
    """Storage clients raise errors of their own, such as for absent credentials. Callers expect OSError."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, "No such file or bucket", str(path)) from error
        number = errno.EACCES if isinstance(error, PermissionError) else errno.EIO
        raise OSError(number, " ".join(str(error).split()).rstrip(".") or type(error).__name__, str(path)) from error


@dataclass(frozen=True, order=True, repr=False)
class RemotePath:
    protocol: str
    key: str
    store: Store = field(compare=False, repr=False)

    def __repr__(self) -> str:
        return f"{self.protocol}://{self.key}"

    def __truediv__(self, name: object) -> "RemotePath":
        return replace(self, key=posixpath.normpath(posixpath.join(self.key, str(name))))

    name = property(lambda self: posixpath.basename(self.key))
    stem = property(lambda self: PurePosixPath(self.key).stem)
    suffix = property(lambda self: PurePosixPath(self.key).suffix)
    parent = property(lambda self: replace(self, key=posixpath.dirname(self.key) or self.key))
    parents = property(lambda self: [] if self.parent == self else [self.parent, *self.parent.parents])

    def with_name(self, name: str) -> "RemotePath":
        return self.parent / name

    def with_suffix(self, suffix: str) -> "RemotePath":
        return self.with_name(self.stem + suffix)

    def relative_to(self, other: "RemotePath") -> PurePosixPath:
        return PurePosixPath(self.key).relative_to(other.key)

    def resolve(self) -> "RemotePath":
        return self

    def is_symlink(self) -> bool:
        return False

    def is_file(self) -> bool:
        return self._entry().get("type") == "file"

    def is_dir(self) -> bool:
        is_known = self.parent.key in self.store.listings and self.parent != self
        return (
            self._entry().get("type") == "directory" if is_known and self.parent._listing() else bool(self._listing())
        )

    def exists(self) -> bool:
        return self.is_dir() or self.is_file() if self.key == self.store.root else bool(self._entry())

    def iterdir(self) -> Iterator["RemotePath"]:
        return (self / name for name in self._listing())

    def glob(self, pattern: str) -> Iterator["RemotePath"]:
        first, _, rest = pattern.partition("/")
        for path in [self / name for name in self._listing() if fnmatchcase(name, first)]:
            yield from [path] if not rest else path.glob(rest) if path.is_dir() else ()

    def stat(self) -> SimpleNamespace:
        if not (entry := self._entry()):
            raise FileNotFoundError(errno.ENOENT, "No such file", str(self))
        version = zlib.crc32(repr([entry.get(key) for key in VERSION_KEYS]).encode())
        mode = S_IFREG if entry["type"] == "file" else S_IFDIR
        return SimpleNamespace(st_mode=mode, st_size=entry["size"], st_mtime_ns=version, st_dev=0, st_ino=str(self))

    def read_bytes(self) -> bytes:
        with requesting(self):
            return self.store.filesystem.cat_file(self.key)

    def read_range(self, start: int, stop: int) -> bytes:
        with requesting(self):
            if stop <= HEAD_BYTES:
                return _head(self.store, self.key)[start:stop]
            return self.store.fetch(self.key, start, stop)

    def _entry(self) -> dict[str, Any]:
        return self.parent._listing().get(self.name, {}) if self.parent != self else {}

    def _listing(self) -> dict[str, dict[str, Any]]:
        if self.protocol == "hf" and "/" not in self.key:  # an account, not a folder
            return {}
        if self.key not in self.store.listings:
            try:
                with requesting(self):
                    entries = self.store.filesystem.ls(self.key, detail=True)
            except OSError as error:
                is_above = not f"{self.key}/".startswith(f"{self.store.root}/")
                if error.errno != errno.ENOENT and not (is_above and error.errno == errno.EACCES):
                    raise
                entries = []
            # Listing a file gives the file itself, and some tools store an empty object to stand for a folder.
            named = {entry["name"].rstrip("/"): entry for entry in entries}
            self.store.listings[self.key] = {
                posixpath.basename(key): entry
                for key, entry in named.items()
                if key != self.key and posixpath.basename(key) not in ("", ".", "..")
            }
        return self.store.listings[self.key]


@lru_cache(maxsize=4 * CONCURRENT_REQUESTS)
def _head(store: Store, key: str) -> bytes:
    return store.fetch(key, 0, HEAD_BYTES)


def remote_path(url: str) -> Path:
    import fsspec

    protocol, _, rest = url.partition("://")
    if "@" in rest.partition("/")[0] or re.search(r"\?.*=", rest):  # it would end up in logs
        raise OptionError(f"A {protocol}:// URL must not hold credentials or a query. Set them in the environment.")
    protocol = {"s3a": "s3", "s3n": "s3"}.get(protocol.lower(), protocol.lower())
    options = {"config_kwargs": {"max_pool_connections": 2 * CONCURRENT_REQUESTS}} if protocol == "s3" else {}
    try:
        filesystem, key = fsspec.url_to_fs(f"{protocol}://{rest}", use_listings_cache=False, **options)
    except ImportError as error:
        advice = "Install the `s3` extra of optimum-ckpt, or s3fs." if protocol == "s3" else str(error)
        raise OptionError(f"{protocol}:// URLs need another package. {advice}") from error
    except (ValueError, TypeError) as error:
        raise OptionError(f"Cannot open {url}: {error}.") from error
    if not (key := key.rstrip("/")):
        raise OptionError(f"{url} names no bucket or folder.")
    return cast(Path, RemotePath(protocol, key, Store(protocol, key, filesystem)))


def is_remote(path: object) -> bool:
    return isinstance(path, RemotePath)


def forget_listings(paths: Iterable[object]) -> None:
    for store in {path.store for path in paths if isinstance(path, RemotePath)}:
        store.listings.clear()


def for_each(function: Callable[[Item], Result], items: Iterable[Item], *, near: object) -> list[Result]:
    """`map`, with the calls side by side if they wait for requests, which they do where `near` is remote."""
    if not is_remote(near):
        return list(map(function, items))
    pool = ThreadPoolExecutor(CONCURRENT_REQUESTS)
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(cancel_futures=True)
