import hashlib
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from builders import SHARED_DATA

import fairveil
from fairveil import InputError
from fairveil.scenarios.datasets import CREDIT
from fairveil.scenarios.tables.builder import load_table

TINY = replace(
    CREDIT, checksum=hashlib.sha256(np.array([[3, 4], [1, 2]], "<i8").tobytes()).hexdigest()
)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    directory = tmp_path / "served"
    directory.mkdir()
    handler = partial(SimpleHTTPRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("FAIRVEIL_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield directory
        server.shutdown()


def test_a_download_is_checked_and_then_cached(mirror):
    with pytest.raises(InputError, match=r"cannot download .*FAIRVEIL_DATA"):
        TINY.read_integer_columns(("a", "b"))
    (mirror / "credit.csv").write_text("ID,X1,Y\n1,3,4\n2,1,9\n")
    with pytest.raises(InputError, match="checksum"):
        TINY.read_integer_columns(("a", "b"))
    assert TINY.find_local_file() is None
    (mirror / "credit.csv").write_text("ID,X1,Y\n1,1.0,2\n2,3,4\n")
    first = TINY.read_integer_columns(("a", "b"))
    (mirror / "credit.csv").unlink()
    assert TINY.read_integer_columns(("a", "b")).equals(first) and first["a"].tolist() == [3, 1]


def test_paysim_error_names_the_expected_file():
    with pytest.raises(InputError, match=r"cannot be downloaded.*paysim\.csv"):
        fairveil.run("paysim")


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the data sets are not available")
@pytest.mark.parametrize(
    ("name", "rows", "unfavourable"),
    [("credit", 30_000, 6636), ("diabetes", 70_692, 35_346), ("paysim", 20_000, 8213)],
)
def test_data_sets_load_from_a_directory_and_their_agents_move(
    monkeypatch, name, rows, unfavourable
):
    monkeypatch.setenv("FAIRVEIL_DATA", str(SHARED_DATA))
    labels = load_table(fairveil.load_scenario(name).population).labels
    assert (len(labels), (~labels).sum()) == (rows, unfavourable)
    assert (
        fairveil.run(name, rounds=1, replicates=3, regimes="public").summary()["moved"].item() > 0
    )
