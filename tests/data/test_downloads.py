"""Downloads, against a server on the loopback interface. No test reaches a public address."""

import hashlib
import http.server
import io
import re
import threading
import types
import zipfile

import pytest

from softmax_lab.data import downloads
from softmax_lab.data.settings import DataSettings
from softmax_lab.data.sources import load
from softmax_lab.errors import InputError

CATALOGUE = downloads.DATA_SETS
FILES = {"x.train.txt": b"a b c\n", "x.valid.txt": b"b\n", "x.test.txt": b"c\n"}


@pytest.fixture(autouse=True)
def server(monkeypatch):
    state = types.SimpleNamespace(files={}, requests=[], missing_bytes=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.path[1:])
            content = state.files.get(self.path[1:])
            if content is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content[: len(content) - state.missing_bytes])

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as httpd:

        def publish(files, inside=""):
            state.files = dict(files)
            hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
            address = f"http://127.0.0.1:{httpd.server_port}/"
            data_sets = {"toy": downloads.DataSet(address, hashes, inside)}
            monkeypatch.setattr(downloads, "DATA_SETS", data_sets)

        state.publish = publish
        publish(FILES)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield state
        httpd.shutdown()


def test_a_data_set_is_downloaded_once(server):
    for _ in range(2):
        assert len(load(DataSettings(source="toy")).train) == 4
    assert server.requests == list(FILES)


def test_a_damaged_download_is_fetched_again(server):
    (downloads.fetch("toy") / "x.valid.txt").write_text("edited")
    assert (downloads.fetch("toy") / "x.valid.txt").read_bytes() == FILES["x.valid.txt"]


def test_a_wrong_checksum_is_refused_and_not_kept(server, cache_folder):
    server.files["x.train.txt"] = b"something else"
    with pytest.raises(InputError, match=r"x\.train\.txt: its SHA-256 is wrong"):
        downloads.fetch("toy")
    assert not any(path.is_file() for path in cache_folder.rglob("*"))


def test_a_cut_off_transfer_leaves_nothing_and_the_next_try_works(server, cache_folder):
    server.missing_bytes = 2
    with pytest.raises(InputError, match=r"Could not download x\.train\.txt"):
        downloads.fetch("toy")
    assert not any(path.is_file() for path in cache_folder.rglob("*"))
    server.missing_bytes = 0
    assert (downloads.fetch("toy") / "x.train.txt").read_bytes() == FILES["x.train.txt"]


def test_the_message_says_which_files_to_put_where_and_that_works(server, cache_folder):
    del server.files["x.valid.txt"]
    with pytest.raises(InputError) as error:
        downloads.fetch("toy")
    folder = cache_folder / "downloads" / "toy"
    wanted = re.findall(r"\n  http://\S+/(\S+)", str(error.value))
    assert str(folder) in str(error.value)
    assert wanted == ["x.valid.txt", "x.test.txt"]
    for name in wanted:
        (folder / name).write_bytes(FILES[name])
    server.requests.clear()
    assert downloads.fetch("toy") == folder
    assert not server.requests


@pytest.mark.parametrize(
    ("members", "inside", "size"),
    [({f"x/{name}": text for name, text in FILES.items()}, "x", 4), ({"x": b"a " * 39}, "x", 36)],
)
def test_an_archive_is_unpacked(server, members, inside, size):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    server.publish({"x.zip": buffer.getvalue()}, inside)
    for _ in range(2):
        assert len(load(DataSettings(source="toy")).train) == size


def test_every_standard_file_has_a_secure_address_and_a_whole_hash():
    assert list(CATALOGUE) == [
        "ptb",
        "wikitext-2",
        "wikitext-103",
        "text8",
        "multi30k",
        "iwslt15-en-vi",
    ]
    for data_set in CATALOGUE.values():
        assert re.fullmatch("https://.*/", data_set.address)
        assert all(re.fullmatch("[0-9a-f]{64}", digest) for digest in data_set.files.values())
