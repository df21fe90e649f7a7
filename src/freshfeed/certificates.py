"""Certificates and keys as text, since an executor does not have the driver's files."""

import re
from pathlib import Path

from freshfeed.errors import FreshfeedError

_BLOCK = re.compile(r"-----BEGIN ([A-Z ]+)-----.*?-----END \1-----", re.DOTALL)


def read_pem(place: str, setting: str, kind: str = "CERTIFICATE") -> str:
    """The blocks of one kind in a file, or in all files of a folder, without the comments between them."""
    path = Path(place)
    try:
        files = sorted(filter(Path.is_file, path.iterdir())) if path.is_dir() else [path]
        text = "\n".join(file.read_text("latin-1") for file in files)
    except OSError as error:  # its text would quote the place, which by mistake may be the key itself
        raise FreshfeedError(f"Cannot read the file that {setting} names: {error.strerror}.") from None
    if not (blocks := [block[0] for block in _BLOCK.finditer(text) if block[1].endswith(kind)]):
        raise FreshfeedError(f"The file that {setting} names has no {kind.lower()} in PEM format.")
    return "\n".join(dict.fromkeys(blocks))
