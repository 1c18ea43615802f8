"""Content hashes and derived seeds."""

import hashlib
import json
from pathlib import Path


def hash_json(*parts: object) -> str:
    """Return a 24-digit hexadecimal hash of JSON-serializable values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:24]


def derive_seed(*parts: object) -> int:
    """Return a 60-bit seed, so that each use of one sweep seed gets an independent generator."""
    return int(hash_json(*parts)[:15], 16)
