"""Unpacks the C headers of wheels.

usage: headers.py FOLDER PACKAGE==RELEASE...
       headers.py --releases PACKAGE

Each wheel gets a folder PACKAGE-RELEASE, with its headers and, last, their hash in `sha256`.

`pip download` is the stable way to get a wheel, but NVIDIA's are up to 700 MB each, and pip has no
command that reads part of one. So `partial.py` tries that first, as a short cut only.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import IO

import partial

# Headers are the same for every platform, so every host takes them from the same wheel.
PLATFORMS = ["manylinux1_x86_64", "manylinux2010_x86_64", "manylinux2014_x86_64"]
PLATFORMS += [f"manylinux_2_{minor}_x86_64" for minor in range(5, 40)]


def read_headers(file: IO[bytes]) -> dict[str, bytes]:
    """Each header of a wheel, by its path inside the `include` folder."""
    headers = {}
    with zipfile.ZipFile(file) as wheel:
        for member in wheel.namelist():
            _, _, name = f"/{member}".partition("/include/")
            path = PurePosixPath(name)
            if path.suffix == ".h" and not path.is_absolute() and ".." not in path.parts:
                headers[name] = wheel.read(member)
    return headers


def pip(command: str, *arguments: str) -> str:
    options = ["--only-binary=:all:", *(f"--platform={platform}" for platform in PLATFORMS)]
    line = [sys.executable, "-m", "pip", command, *options, *arguments]
    process = subprocess.run(line, capture_output=True, text=True)
    if process.returncode != 0:
        sys.exit(process.stderr)
    return process.stdout


def print_releases(package: str) -> None:
    _, _, rest = pip("index", "versions", package).partition("Available versions: ")
    print(rest.splitlines()[0].replace(",", ""))


def download_headers(wheel: str) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        pip("download", "--no-deps", f"--dest={folder}", wheel)
        with next(Path(folder).iterdir()).open("rb") as file:
            return read_headers(file)


def write_headers(headers: dict[str, bytes], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    digest = hashlib.sha256()
    for name, text in sorted(headers.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text)
        digest.update(f"{name} {len(text)}\n".encode() + text)
    (folder / "sha256").write_text(digest.hexdigest())


def unpack(folder: str, *wheels: str) -> None:
    index = partial.Index(PLATFORMS)

    def fetch(wheel: str) -> None:
        try:
            headers = read_headers(index.open(wheel))
        except Exception as error:
            print(f"downloading all of {wheel}, as part cannot be read: {error}", file=sys.stderr)
            headers = download_headers(wheel)
        if not headers:
            sys.exit(f"{wheel} has no header in an `include` folder; name a wheel that has them")
        write_headers(headers, Path(folder, wheel.replace("==", "-")))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(fetch, wheels))


if __name__ == "__main__":
    if sys.argv[1] == "--releases":
        print_releases(sys.argv[2])
    else:
        unpack(*sys.argv[1:])
