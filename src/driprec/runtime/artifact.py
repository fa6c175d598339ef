"""The model file: one safetensors file with explicit keys, a format version and a checksum. It holds no code."""

import hashlib
import io
import json
import mmap
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from driprec.data.dataset import Catalog
from driprec.data.matrix import InteractionMatrix, build_binary_csr
from driprec.errors import FileError, FormatVersionError, ModelFileError, TrainingError
from driprec.io.files import write_atomically
from driprec.runtime.adoption import AdoptionHead
from driprec.runtime.backend import create_backend
from driprec.runtime.drip import DripScorer, add_key_prefix, select_key_prefix
from driprec.runtime.hashed_ids import HashedIds
from driprec.runtime.metadata import ModelMetadata
from driprec.runtime.migrations import migrate_version_1
from driprec.runtime.network import Architecture
from driprec.runtime.state import ModelState

FORMAT_VERSION = 2
_HEADER_KEY = "driprec"  # one key that holds JSON, because safetensors writes several keys in random order
_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors
_DTYPES = {"BOOL": "?", "U8": "u1", "I32": "<i4", "I64": "<i8", "F32": "<f4", "F64": "<f8"}


@dataclass(frozen=True)
class Artifact:
    """A verified model file, migrated to the current format."""

    format_version: int
    """As stored in the file."""
    checksum: str
    metadata: ModelMetadata
    architecture: Architecture
    arrays: dict[str, np.ndarray]

    def build_state(self, device: str = "cpu") -> ModelState:
        metadata, arrays = self.metadata, self.arrays
        offsets, new_domains = arrays["catalog.offsets"], np.array([domain.is_new for domain in metadata.domains])
        matrix = build_binary_csr(arrays["histories.indices"], arrays["histories.indptr"], int(offsets[-1]))
        times = arrays.get("histories.first_time"), arrays.get("histories.last_time")
        return ModelState(
            metadata,
            Catalog(
                tuple(domain.domain for domain in metadata.domains), _decode_text(arrays["catalog.items"]), offsets
            ),
            _decode_text(arrays["catalog.titles"]) if "catalog.titles" in arrays else None,
            _decode_text(arrays["histories.users"]),
            InteractionMatrix(matrix, offsets, arrays["histories.tried"], *times, arrays.get("histories.attributes")),
            arrays["catalog.popularity"],
            DripScorer.from_arrays(arrays, self.architecture, new_domains, create_backend(device)),
            AdoptionHead(select_key_prefix("adoption", arrays), metadata.horizon_days),
            _decode_frame(arrays["paths"]) if "paths" in arrays else None,
            arrays.get("attributes.fallback_logits"),
        )


def serialize_state(state: ModelState) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return the file's JSON header and its arrays."""
    histories = state.histories
    optional_arrays = {
        "catalog.items": _encode_text(state.catalog.items),
        "catalog.titles": None if state.titles is None else _encode_text(state.titles),
        "catalog.offsets": state.catalog.offsets,
        "catalog.popularity": state.popularity,
        "histories.users": _encode_text(state.users),
        "histories.indptr": histories.matrix.indptr,
        "histories.indices": histories.matrix.indices,
        "histories.tried": histories.tried,
        "histories.first_time": histories.first_time,
        "histories.last_time": histories.last_time,
        "histories.attributes": histories.attributes,
        "attributes.fallback_logits": state.fallback_attribute_logits,
        "paths": None if state.paths is None else _encode_frame(state.paths),
    } | (state.scorer.to_arrays() | add_key_prefix("adoption", state.adoption.weights))
    # safetensors silently scrambles an array that is not contiguous.
    arrays = {key: np.asarray(array, order="C") for key, array in optional_arrays.items() if array is not None}
    card = {"metadata": state.metadata.model_dump(mode="json"), "architecture": asdict(state.scorer.architecture)}
    return {"format": FORMAT_VERSION, "checksum": _compute_checksum(card, arrays), "card": card}, arrays


def save_state(state: ModelState, path: Path) -> None:
    header, arrays = serialize_state(state)
    for key, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise TrainingError(f"The model was not saved: {key} is not finite. Decrease learning_rate in `config`.")
    with write_atomically(path, private=True) as temporary_path:
        try:
            save_file(arrays, temporary_path, metadata={_HEADER_KEY: json.dumps(header)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        temporary_path.chmod(0o600)


def read_artifact(path: Path) -> Artifact:
    """Verify a model file and map it into memory. The arrays change if the file is overwritten in place."""
    if not path.is_file():
        raise FileError(f"The model file {path} does not exist. Check the path.", "model", str(path))
    message = f"{path} is damaged, or is not a driprec model: {{}}. Copy it again, or fit a new model."
    try:
        with path.open("rb") as file, safe_open(path, "np") as tensors:
            header = json.loads((tensors.metadata() or {})[_HEADER_KEY])
            if (version := header["format"]) > FORMAT_VERSION:
                raise FormatVersionError(
                    f"{path} has format version {version}, and this driprec reads up to {FORMAT_VERSION}. "
                    "Upgrade driprec.",
                    "model",
                    str(path),
                )
            arrays = _map_arrays(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        if _compute_checksum(header["card"], arrays) != header["checksum"]:
            raise ModelFileError(message.replace("{}", "its checksum does not match"), "model", str(path))
        card, arrays = migrate_version_1(header["card"], arrays) if version == 1 else (header["card"], arrays)
        metadata, architecture = ModelMetadata.model_validate(card["metadata"]), Architecture(**card["architecture"])
        return Artifact(version, header["checksum"], metadata, architecture, arrays)
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error}. Check its permissions.", "model", str(path)) from error
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise ModelFileError(message.replace("{}", "its header cannot be read"), "model", str(path)) from error


def read_forgotten_users(path: Path) -> HashedIds | None:
    """Read only the header, which survives most damage. Return None if `path` has no model header."""
    if not path.is_file():
        return None
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(json.loads(file.read(min(size, _MAX_HEADER_BYTES)))["__metadata__"][_HEADER_KEY])
        return HashedIds.model_validate(header["card"].get("metadata", {}).get("forgotten", {}))
    except OSError as error:
        raise FileError(f"Cannot read {path}: {error}. Check its permissions.", "model", str(path)) from error
    except ValueError, KeyError, TypeError:
        return None


def _map_arrays(buffer: mmap.mmap) -> dict[str, np.ndarray]:
    """Return views of a validated file. The NumPy loader of safetensors would copy every array."""
    data_start = 8 + int.from_bytes(buffer[:8], "little")
    data, entries = np.frombuffer(buffer, np.uint8, offset=data_start), json.loads(buffer[8:data_start])
    del entries["__metadata__"]
    return {
        key: data[slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for key, entry in entries.items()
    }


def _compute_checksum(card: Any, arrays: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256(json.dumps(card, sort_keys=True).encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype.str} {array.shape}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _encode_text(values: pl.Series) -> np.ndarray:
    return _encode_frame(values.to_frame("text"))


def _encode_frame(frame: pl.DataFrame) -> np.ndarray:
    """Return an Arrow file of plain strings. Polars' string views would retain the bytes of removed values."""
    buffer = io.BytesIO()
    frame.write_ipc(buffer, compression="uncompressed", compat_level=pl.CompatLevel.oldest())
    return np.frombuffer(buffer.getbuffer(), np.uint8)


def _decode_text(array: np.ndarray) -> pl.Series:
    return _decode_frame(array)["text"]


def _decode_frame(array: np.ndarray) -> pl.DataFrame:
    return pl.read_ipc(array.tobytes()).rechunk()
