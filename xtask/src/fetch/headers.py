"""Unpacks wheels' C headers without downloading the rest of them, which can be 700 MB each.

usage: headers.py FOLDER PACKAGE==RELEASE...

Each wheel gets a folder PACKAGE-RELEASE, with its headers and, last, their hash in `sha256`.

pip finds the wheels and makes the requests, so its index, proxy and credentials apply. Its command
line cannot do this, so these are the internal calls that pip-tools also relies on.
"""

import hashlib
import io
import shutil
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from pip._internal.commands import create_command
from pip._internal.models.target_python import TargetPython

# Headers are the same for every platform, so every host takes them from the same wheel.
PLATFORMS = ["manylinux2014_x86_64"] + [f"manylinux_2_{n}_x86_64" for n in range(17, 40)]


class RemoteFile(io.RawIOBase):
    """A file that is read by HTTP range requests."""

    def __init__(self, http: Any, url: str) -> None:
        self.http, self.url, self.position = http, url, 0
        self.size = int(self.request(0, 1).headers["Content-Range"].split("/")[1])

    def request(self, start: int, end: int) -> Any:
        headers = {
            "Range": f"bytes={start}-{end - 1}",
            "Accept-Encoding": "identity",
            "Cache-Control": "no-cache, no-store",
        }
        response = self.http.get(self.url, headers=headers, stream=True)
        response.raise_for_status()
        if response.status_code != 206:
            sys.exit("pip's index cannot serve part of a file; use one that takes range requests")
        return response

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def readinto(self, buffer: Any) -> int:
        end = min(self.position + len(buffer), self.size)
        data = self.request(self.position, end).content if self.position < end else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)


def open_wheel(finder: Any, http: Any, package: str, release: str) -> IO[bytes]:
    for candidate in finder.find_all_candidates(package):
        link = candidate.link
        if str(candidate.version) == release and link.is_wheel:
            if link.is_file:
                return open(link.file_path, "rb")
            return io.BufferedReader(RemoteFile(http, link.url_without_fragment), 1 << 18)
    sys.exit(f"pip finds no x86-64 Linux wheel of {package} {release}")


def unpack(file: IO[bytes], folder: Path) -> None:
    with zipfile.ZipFile(file) as wheel:
        members = [name for name in wheel.namelist() if Path(name).match("include/*.h")]
        headers = {Path(name).name: wheel.read(name) for name in members}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    digest = hashlib.sha256()
    for name, text in sorted(headers.items()):
        (folder / name).write_bytes(text)
        digest.update(f"{name} {len(text)}\n".encode() + text)
    (folder / "sha256").write_text(digest.hexdigest())


def main(folder: str, *wheels: str) -> None:
    pip: Any = create_command("download")
    options, _ = pip.parse_args([])
    http = pip._build_session(options)
    finder = pip._build_package_finder(options, http, TargetPython(platforms=PLATFORMS))

    def fetch(wheel: str) -> None:
        package, release = wheel.split("==")
        unpack(open_wheel(finder, http, package, release), Path(folder, f"{package}-{release}"))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, wheels))


if __name__ == "__main__":
    main(*sys.argv[1:])
