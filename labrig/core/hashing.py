"""Task keys and seeds. Sessions store these keys, so neither the encoding nor the hash may change."""

import hashlib
import json

from pydantic_core import to_jsonable_python

KEY_LENGTH = 20
SEED_LENGTH = 12


def compute_key(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(to_jsonable_python(inputs), sort_keys=True).encode()).hexdigest()[:KEY_LENGTH]


def derive_seed(key: str) -> int:
    return int(key[:SEED_LENGTH], 16)
