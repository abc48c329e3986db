"""The cache that the tests share, so that each real model is prepared once."""

import hashlib
import shutil

from support.data import ROOT

_CACHES = ROOT / ".tools" / "test-cache"
_PREPARING_CODE = ("runtime/preparing", "runtime/backends", "runtime/models", "runtime/onnx", "runtime/system")
_PREPARING_FILES = ("runtime/cache.py", "runtime/memo.py", "schemas/facts.py", "schemas/types.py")


def shared_cache():
    """Give a folder that is named after the code that fills it, so that a change to that code starts an empty one."""
    sources = [path for folder in _PREPARING_CODE for path in (ROOT / folder).rglob("*.py")]
    sources += [ROOT / name for name in _PREPARING_FILES]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(sources))).hexdigest()[:16]
    for folder in _CACHES.glob("*"):
        if folder.name != digest:
            shutil.rmtree(folder, ignore_errors=True)
    return _CACHES / digest
