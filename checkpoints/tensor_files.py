"""Reads and writes named tensors: safetensors folders, and torch.distributed.checkpoint (DCP) folders."""

import json
import math
import pickle
import shutil
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from checkpoints.files import leaves_folder
from checkpoints.safetensors_index import INDEX, SINGLE_FILE, stored_tensors
from grpo.errors import Damaged

warnings.filterwarnings("ignore", "torch.distributed is disabled", UserWarning)

SAFETENSORS_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class TensorSource(Protocol):
    @property
    def described(self) -> Mapping[str, torch.Tensor]:
        """Each tensor's shape and dtype, as a tensor that need hold no data."""

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        """Converts to each target's dtype and device, one tensor at a time."""


class TensorsInMemory:
    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.described = tensors

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        for name, target in targets.items():
            target.copy_(self.described[name])


class SafetensorsFolder:
    def __init__(self, folder: Path, single_file: str = SINGLE_FILE) -> None:
        self._stored = stored_tensors(folder, single_file)
        self.described = {}
        for name, tensor in self._stored.items():
            if tensor.dtype not in SAFETENSORS_DTYPES:
                raise Damaged(f"{tensor.file} holds {name} as {tensor.dtype}, which its config.json does not explain.")
            self.described[name] = torch.empty(tensor.shape, dtype=SAFETENSORS_DTYPES[tensor.dtype], device="meta")

    def read(self, name: str) -> torch.Tensor:
        # Mapped anew for each tensor, so that its pages leave memory with it.
        with safe_open(self._stored[name].file, "pt") as shard:
            tensor: torch.Tensor = shard.get_tensor(name)
        return tensor

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        for name, target in targets.items():
            target.copy_(self.read(name))


class DcpFolder:
    """DCP's own files, or the safetensors shards that it writes rank by rank."""

    def __init__(self, folder: Path, *, safetensors: bool = False) -> None:
        self._folder = folder
        self._reader = _ShardReader(str(folder)) if safetensors else _GuardedReader(folder)
        metadata = self._reader.read_metadata()
        self._keys, self.described = {}, {}
        for key, entry in metadata.state_dict_metadata.items():
            if isinstance(entry, TensorStorageMetadata):
                pieces = {tuple(chunk.offsets): math.prod(chunk.sizes) for chunk in entry.chunks}
                if sum(pieces.values()) != math.prod(entry.size):
                    raise Damaged(f"{folder} holds only a part of {key}: a rank's shard is missing.")
                # Trainers often save {"model": state}, which DCP flattens.
                path = (metadata.planner_data or {}).get(key, ())
                name = str(path[1]) if len(path) == 2 and path[0] == "model" else key
                self._keys[name] = key
                self.described[name] = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def read_into(self, targets: Mapping[str, torch.Tensor]) -> None:
        try:
            dcp.load({self._keys[name]: t for name, t in targets.items()}, storage_reader=self._reader, no_dist=True)
        except CheckpointException as error:
            cause = _first_failure(error)
            raise Damaged(f"{self._folder} cannot be read: {str(cause).partition(chr(10))[0]}") from cause


def checksum(tensor: torch.Tensor) -> int:
    """The exact sum of the values' bits. An engine may transpose a tensor, widen it or pad it with zeros."""
    pieces = tensor.flatten().split(2**22)
    return int(sum(piece.float().view(torch.int32).sum(dtype=torch.int64) for piece in pieces))


def write_shards(shards: Iterable[Mapping[str, torch.Tensor]], folder: Path) -> None:
    """Writes a model's weights beside its config.json, with only one shard in memory at a time."""
    weight_map: dict[str, str] = {}
    size = 0
    for number, tensors in enumerate(shards, 1):
        file = folder / f"model-{number:05d}.safetensors"
        save_file({name: t.clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}, file)
        shutil.copymode(folder / "config.json", file)  # safetensors lets only the owner read it.
        weight_map |= dict.fromkeys(tensors, file.name)
        size += sum(tensor.nbytes for tensor in tensors.values())
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}, indent=1))


def write_dcp_share(tensors: Mapping[str, torch.Tensor], folder: Path, rank: int) -> list[Path]:
    """Writes whole tensors without a word to the other ranks. Returns the files, which `join_dcp` joins."""
    own = folder / f"rank-{rank}"
    # With more threads, DCP drops their errors, and reports a save on a full disk as done.
    writer = dcp.FileSystemWriter(own, thread_count=1, per_thread_copy_ahead=0)
    try:
        dcp.save(dict(tensors), storage_writer=writer, no_dist=True)
    except CheckpointException as error:
        failure = _first_failure(error)
    else:
        return [file.rename(folder / _share_name(file.name, rank)) for file in own.glob("*.distcp")]
    raise failure  # Raised in the handler, it would lose its own context, which is the error that names a full disk.


def join_dcp(folder: Path, ranks: int) -> None:
    joined = Metadata({}, {}, {})
    for rank in range(ranks):
        own = folder / f"rank-{rank}"
        part = dcp.FileSystemReader(own).read_metadata()
        joined.state_dict_metadata |= part.state_dict_metadata
        joined.planner_data |= part.planner_data
        for index, piece in part.storage_data.items():
            joined.storage_data[index] = replace(piece, relative_path=_share_name(piece.relative_path, rank))
        joined.version = part.version
        shutil.rmtree(own)
    (folder / ".metadata").write_bytes(pickle.dumps(joined))


def _share_name(name: str, rank: int) -> str:
    return name.replace("__0_", f"__{rank}_")


def _first_failure(error: CheckpointException) -> BaseException:
    """`CheckpointException` is no `Exception`, and would slip past every handler."""
    return next(iter(error.failures.values()))[0]


class _MetadataUnpickler(pickle.Unpickler):
    """DCP's metadata is a pickle. This one can build the classes that it consists of, and call nothing else."""

    _ALLOWED = frozenset(
        [
            *(
                ("torch.distributed.checkpoint.metadata", name)
                for name in (
                    "Metadata",
                    "MetadataIndex",
                    "StorageMeta",
                    "TensorProperties",
                    "TensorStorageMetadata",
                    "ChunkStorageMetadata",
                    "BytesStorageMetadata",
                    "_MEM_FORMAT_ENCODING",
                )
            ),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("torch.serialization", "_get_layout"),
            ("torch", "Size"),
            ("collections", "OrderedDict"),
        ]
    )

    def find_class(self, module: str, name: str) -> Any:
        if name == "PosixPath" and module in ("pathlib", "pathlib._local"):
            return Path
        if (module, name) in self._ALLOWED or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it would run {module}.{name}, which is no part of a checkpoint")


class _GuardedReader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as stream:
                self._metadata: Metadata = _MetadataUnpickler(stream).load()
            files = {str(piece.relative_path) for piece in self._metadata.storage_data.values()}
        except Exception as error:  # A damaged pickle can raise anything.
            raise Damaged(f"{folder / '.metadata'} is refused: {error}.") from None
        for file in sorted(files):
            if leaves_folder(file):
                raise Damaged(f"{folder / '.metadata'} points outside its folder, to {file}.")
            if not (folder / file).is_file():
                raise Damaged(f"{folder} is missing the shard {file}.")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata


class _ShardReader(dcp.HuggingFaceStorageReader):
    def __init__(self, folder: str) -> None:
        super().__init__(folder)
        for shard in sorted(Path(folder).glob("*.safetensors")):
            try:
                with safe_open(shard, "pt"):
                    pass
            except SafetensorError as error:
                raise Damaged(f"The shard {shard} is cut short or damaged: {error}.") from None
        self._metadata = super().read_metadata()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self._metadata
