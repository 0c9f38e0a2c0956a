"""The standard data sets, downloaded once and checked against their SHA-256."""

import contextlib
import dataclasses
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path

from softmax_lab.data import cache
from softmax_lab.errors import InputError


@dataclasses.dataclass(frozen=True)
class DataSet:
    """The files under one address, with their hashes; `inside` is the text's path in an archive."""

    address: str
    files: Mapping[str, str]
    inside: str = ""


_CATALOGUE = tomllib.loads(Path(__file__).with_name("data_sets.toml").read_text("utf-8"))
DATA_SETS = {name: DataSet(**entry) for name, entry in _CATALOGUE.items()}


def fetch(name: str) -> Path:
    """The file or folder that holds a data set's text, after downloading whatever is missing."""
    data_set, folder = DATA_SETS[name], cache.folder() / "downloads" / name
    missing = [
        file
        for file, digest in data_set.files.items()
        if not (folder / file).is_file() or cache.sha256(folder / file) != digest
    ]
    while missing:
        try:
            _download(
                data_set.address + missing[0], data_set.files[missing[0]], folder / missing[0]
            )
        except (OSError, ValueError) as error:  # Every error of `requests` is an OSError.
            cause = "its SHA-256 is wrong" if type(error) is ValueError else str(error)[:200]
            addresses = "".join(f"\n  {data_set.address}{file}" for file in missing)
            raise InputError(
                f"Could not download {missing[0]}: {cause}.\n"
                f"Put these files, unchanged, in {folder}:{addresses}\n"
                f"Or give your own copy's path, such as data.source=./{name}."
            ) from None
        missing.pop(0)
    if not data_set.inside:
        return folder
    (archive,) = data_set.files
    return _unpack(folder / archive) / data_set.inside


def _download(address: str, digest: str, path: Path) -> None:
    import pooch

    print(f"Downloading {address}", file=sys.stderr)
    pooch.get_logger().setLevel("WARNING")
    with contextlib.ExitStack() as responses:  # pooch leaves a failed response's socket open.
        get = pooch.HTTPDownloader(
            chunk_size=1 << 16, hooks={"response": lambda got, **_: responses.enter_context(got)}
        )
        pooch.retrieve(address, f"sha256:{digest}", path.name, path.parent, downloader=get)


def _unpack(archive: Path) -> Path:
    """Unpacks all or nothing, so that a killed process never leaves half a corpus."""
    target = archive.with_name("unpacked")
    if not target.exists():
        try:
            with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
                with zipfile.ZipFile(archive) as members:
                    members.extractall(Path(scratch) / target.name)
                (Path(scratch) / target.name).rename(target)
        except OSError as error:
            if not target.exists():  # Another run of a sweep may have been quicker.
                raise InputError(f"Cannot unpack {archive}: {error.strerror}.") from None
    return target
