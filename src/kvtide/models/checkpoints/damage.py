"""What the formats say alike of a file that is not whole."""

from pathlib import Path

LFS_POINTER = b"version https://git-lfs"


def fetch_again(path: Path) -> str:
    # In the hub's cache the path is a link, and the client would link to the same damaged file again.
    return f"delete {path.resolve() if path.is_symlink() else 'it'} and download or copy it again"
