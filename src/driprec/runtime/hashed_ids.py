"""A set of user ids that a model file can store without storing the ids."""

import secrets
from base64 import b64decode, b64encode
from collections.abc import Mapping
from hashlib import blake2b

import numpy as np
import polars as pl
from pydantic import BaseModel, ConfigDict, Field

_DIGEST = np.dtype("<u8")


class HashedIds(BaseModel):
    """Keyed BLAKE2 digests. The key is stored with them, so the set can be tested for an id but not listed."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    digests: dict[str, str] = Field(default_factory=dict, repr=False)
    """Base64 of the sorted 64-bit digests, by hexadecimal key. A union of independent sets has several keys."""

    def __len__(self) -> int:
        return sum(map(len, self._decode_digests().values()))

    def __bool__(self) -> bool:
        return bool(self.digests)

    def __or__(self, other: HashedIds) -> HashedIds:
        left, right = self._decode_digests(), other._decode_digests()
        return _encode_digests(left | right | {key: np.union1d(left[key], right[key]) for key in left.keys() & right})

    def __sub__(self, other: HashedIds) -> HashedIds:
        left, right = self._decode_digests(), other._decode_digests()
        return _encode_digests(left | {key: np.setdiff1d(left[key], right[key]) for key in left.keys() & right})

    def match_ids(self, ids: pl.Series) -> np.ndarray:
        """Return a mask of the `ids` that are in the set."""
        is_member = np.zeros(len(ids), bool)
        for key, digests in self._decode_digests().items():
            is_member |= np.isin(_hash_ids(ids, key), digests)
        return is_member

    def add_ids(self, ids: pl.Series) -> HashedIds:
        key = next(iter(self.digests), secrets.token_hex(16))
        return self | _encode_digests({key: np.unique(_hash_ids(ids.filter(~self.match_ids(ids)), key))})

    def remove_ids(self, ids: pl.Series) -> HashedIds:
        return self - _encode_digests({key: _hash_ids(ids, key) for key in self.digests})

    def _decode_digests(self) -> dict[str, np.ndarray]:
        return {key: np.frombuffer(b64decode(text), _DIGEST) for key, text in self.digests.items()}


def _encode_digests(digests: Mapping[str, np.ndarray]) -> HashedIds:
    return HashedIds(digests={key: b64encode(array.tobytes()).decode() for key, array in digests.items() if len(array)})


def _hash_ids(ids: pl.Series, key: str) -> np.ndarray:
    secret = bytes.fromhex(key)
    digests = (blake2b(name.encode(), digest_size=_DIGEST.itemsize, key=secret).digest() for name in ids.to_list())
    return np.frombuffer(b"".join(digests), _DIGEST)
