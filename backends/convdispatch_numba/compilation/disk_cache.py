"""The per-user cache of object code: one file per fingerprint, a SHA-256 checksum and the code.

Files are replaced atomically, so processes may share the directory. A file that is unreadable or
fails its checksum is a miss, and a directory that cannot be written only costs recompilation.
"""

import hashlib
import os
from contextlib import suppress

from convdispatch.backend import get_cache_directory

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def read_object_code(fingerprint: str) -> bytes | None:
    try:
        content = (get_cache_directory() / fingerprint).read_bytes()
    except OSError:
        return None
    checksum, code = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
    return code if checksum == _compute_checksum(fingerprint, code) else None


def write_object_code(fingerprint: str, code: bytes) -> None:
    directory = get_cache_directory()
    temporary = directory / f"{fingerprint}.{os.urandom(8).hex()}.tmp"
    with suppress(OSError):
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            temporary.write_bytes(_compute_checksum(fingerprint, code) + code)
            temporary.replace(directory / fingerprint)
        finally:
            temporary.unlink(missing_ok=True)


def _compute_checksum(fingerprint: str, code: bytes) -> bytes:
    return hashlib.sha256(fingerprint.encode() + code).digest()
