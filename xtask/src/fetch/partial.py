"""Opens a wheel of pip's index without downloading it.

pip finds the wheel and makes the requests, so its index, proxy and credentials apply. That takes
pip's private modules, which any release may change. Nothing here is needed: on any exception,
`headers.py` uses `pip download`.
"""

import io
import threading
from typing import IO, Any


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
            raise OSError("pip's index does not take range requests")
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


class Index:
    """The wheels that pip can find for some platforms."""

    def __init__(self, platforms: list[str]) -> None:
        self.platforms = platforms
        self.lock = threading.Lock()
        self.http: Any = None
        self.finder: Any = None

    def connect(self) -> None:
        from pip._internal.commands import create_command
        from pip._internal.models.target_python import TargetPython

        pip: Any = create_command("download")
        options, _ = pip.parse_args([])
        self.http = pip._build_session(options)
        target = TargetPython(platforms=self.platforms)
        self.finder = pip._build_package_finder(options, self.http, target)

    def open(self, wheel: str) -> IO[bytes]:
        package, release = wheel.split("==")
        with self.lock:
            if self.finder is None:
                self.connect()
            candidates = self.finder.find_all_candidates(package)
        for candidate in candidates:
            link = candidate.link
            if str(candidate.version) == release and link.is_wheel:
                if link.is_file:
                    return open(link.file_path, "rb")
                return io.BufferedReader(RemoteFile(self.http, link.url_without_fragment), 1 << 18)
        raise LookupError("pip's index lists no such wheel")
