"""The files of an index.

Tensors go into safetensors files that are named by their checksum, and never change. They count once the manifest
lists them, and that is replaced in one step. So a process that is killed at any point leaves the index as it was.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

_FORMAT, _VERSION = "curvext.influence.Index", 1
_MANIFEST = "index.json"
_DIGITS = 16  # Of a SHA-256 in hexadecimal.
_OURS = re.compile(rf"(\d{{6,}}|fisher)-[0-9a-f]{{{_DIGITS}}}\.safetensors|[0-9a-f]{{32}}\.partial")

BatchRecord = tuple[str | None, int]  # A batch's checksum, if it has one, and its number of rows.


@dataclass(frozen=True)
class Manifest:
    """What an index holds.

    Attributes:
        model: The checksum of the model's state.
        parameters: For each parameter, in the order of the columns: the name that chose its projection, and its place
            in that state.
        shards: Each file's name and number of rows, in the order of the ids.
        fisher: The name of the file with the diagonal blocks of Σ rrᵀ over all rows r.
    """

    dim: int
    seed: int
    model: str
    parameters: list[tuple[str, int]]
    shards: list[tuple[str, int]] = field(default_factory=list)
    fisher: str | None = None

    @property
    def rows(self) -> int:
        return sum(rows for _, rows in self.shards)

    @property
    def files(self) -> list[str]:
        return [name for name, _ in self.shards] + ([self.fisher] if self.fisher else [])


class Folder:
    """The folder of one index. It may hold other files too, which are left alone."""

    def __init__(self, path: str | os.PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self.lock = FileLock(self.path / "index.lock")

    def create(self, manifest: Manifest) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with self.lock:
            if (self.path / _MANIFEST).exists() or any(path.suffix == ".safetensors" for path in self._own_files()):
                raise FileExistsError(f"{self.path} already holds an index. Use Index.open, or choose another folder.")
            self.commit(manifest)

    def manifest(self) -> Manifest:
        if not (self.path / _MANIFEST).is_file():
            raise FileNotFoundError(f"{self.path} holds no index: it has no {_MANIFEST}. Make one with Index.create.")
        try:
            stored = json.loads((self.path / _MANIFEST).read_bytes())
        except ValueError:
            raise self._damaged(_MANIFEST, "is no JSON") from None
        if not isinstance(stored, dict) or stored.pop("format", None) != _FORMAT:
            raise ValueError(f"The {_MANIFEST} in {self.path} is not that of a curvext index. Check the path.")
        if (version := stored.pop("version", None)) != _VERSION:
            raise ValueError(f"The index has format version {version}, and this release reads 1. Upgrade curvext.")
        if stored.pop("checksum", None) != _checksum(json.dumps(stored, sort_keys=True).encode()):
            raise self._damaged(_MANIFEST, "has changed since it was written")
        return Manifest(**stored)

    def commit(self, manifest: Manifest) -> None:
        """Replace the manifest, and delete what it does not list. The caller holds the lock."""
        if missing := [name for name in manifest.files if not (self.path / name).exists()]:
            raise ValueError(f"{self.path} lacks {missing[0]}. All ranks must see this folder, on one file system.")
        fields = asdict(manifest)
        checksum = _checksum(json.dumps(fields, sort_keys=True).encode())
        self._write(
            _MANIFEST, json.dumps({"format": _FORMAT, "version": _VERSION, "checksum": checksum} | fields).encode()
        )
        for path in set(self._own_files()) - {self.path / name for name in manifest.files}:
            path.unlink()

    def verify(self, manifest: Manifest) -> None:
        for name in manifest.files:
            if not (self.path / name).exists():
                raise self._damaged(name, "is missing")
            if not self._is_intact(name):
                raise self._damaged(name, "has changed since it was written")

    def load(self, name: str) -> dict[str, Tensor]:
        """Map a file's tensors into memory."""
        try:
            return load_file(self.path / name)
        except (FileNotFoundError, SafetensorError) as error:
            raise self._damaged(name, f"cannot be read ({error})") from None

    def save_shard(self, after: int, rows: Tensor, batches: list[BatchRecord]) -> str:
        """Store rows that are to be added to an index of length `after`, and return the file's name."""
        return self._save(f"{after:06}", save({"rows": rows}, {"batches": json.dumps(batches)}))

    def save_fisher(self, blocks: list[Tensor]) -> str:
        return self._save("fisher", save({str(number): block for number, block in enumerate(blocks)}))

    def unfinished(self, after: int) -> Iterator[tuple[str, list[BatchRecord]]]:
        """Yield the shards that an interrupted `add` has left for an index of this length, with their batches."""
        for path in self._own_files():
            if path.name.startswith(f"{after:06}-") and self._is_intact(path.name):
                with safe_open(path, "pt") as file:
                    yield path.name, json.loads(file.metadata()["batches"])

    def _save(self, prefix: str, content: bytes) -> str:
        name = f"{prefix}-{_checksum(content)}.safetensors"
        self._write(name, content)
        return name

    def _write(self, name: str, content: bytes) -> None:
        partial = self.path / f"{uuid.uuid4().hex}.partial"
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.path / name)

    def _own_files(self) -> list[Path]:
        return [path for path in self.path.iterdir() if _OURS.fullmatch(path.name)]

    def _is_intact(self, name: str) -> bool:
        with (self.path / name).open("rb") as file:
            return name.endswith(f"-{hashlib.file_digest(file, 'sha256').hexdigest()[:_DIGITS]}.safetensors")

    def _damaged(self, name: str, how: str) -> ValueError:
        return ValueError(
            f"The index in {self.path} is damaged: {name} {how}. Restore that file, or build a new index."
        )


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGITS]
