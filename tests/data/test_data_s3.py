"""S3, against moto's server on loopback, behind a proxy that breaks some of the answers."""

import collections
import http.client
import http.server
import threading

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_support import load, refusal, saved, write_tar
from moto import server as moto_server
from test_data_objects import AS_IS, assert_clean, coco_download, voc_devkit, yolo_roboflow

KEYS = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}


class Proxy(http.server.BaseHTTPRequestHandler):
    """Passes requests on, and spoils answers to GET in the ways that `server.faults` lists in turn."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        upstream = http.client.HTTPConnection(*self.server.upstream)
        path = self.path + ("&max-keys=7" if "list-type" in self.path else "")
        upstream.request(self.command, path, headers=dict(self.headers))
        answer = upstream.getresponse()
        body = answer.read()
        upstream.close()
        with self.server.lock:
            is_listing = "list-type" in self.path
            self.server.seen.update(listing=is_listing, ranged="range" in self.headers)
            fault = self.server.faults[0] if self.command == "GET" else None
            self.server.faults.rotate(-1 if self.command == "GET" else 0)
            self.server.seen[fault] += 1
        self.close_connection = fault is not None
        if fault == "busy":
            self.send_error(503)
        elif fault != "dropped":
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def bucket():
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = ("127.0.0.1", server.get_host_and_port()[1])
    client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{address[1]}", region_name="us-east-1", **KEYS)
    client.create_bucket(Bucket="data")
    yield address, lambda key, body: client.put_object(Bucket="data", Key=key, Body=body, ACL="public-read")
    server.stop()


@pytest.fixture
def proxy(bucket):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.upstream, server.put = bucket
        server.lock, server.seen, server.faults = threading.Lock(), collections.Counter(), collections.deque([None])
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.env = {"AWS_ENDPOINT_URL": server.url} | {name.upper(): value for name, value in KEYS.items()}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("copy_bytes", [1 << 30, 0], ids=["copied", "in_place"])
def test_a_listing_of_several_pages_through_dropped_connections(proxy, tmp_path, copy_bytes):
    for shard in range(16):
        text = "x,label\n" + "".join(f"{shard * 50 + row},{row % 2}\n" for row in range(50))
        (tmp_path / f"part {shard:02}.csv").write_text(text)
        proxy.put(f"set/train/part {shard:02}.csv", text)
    proxy.put("set/train/.DS_Store", "stray")
    proxy.put("set2/train/part.csv", "x,label\n-1,0\n")
    proxy.faults.extend(["cut", None, None, "dropped", None, None, "busy", None, None, None, "cut", None, None])
    report = load("s3://data/set", proxy.env, shuffle=True, copy_bytes=copy_bytes)
    assert np.array_equal(report["features"], load(tmp_path, shuffle=True)["features"])
    assert "s3://data/set/train/part 03.csv, row 2" in report["origins"]
    assert proxy.seen["listing"] >= 3 and all(proxy.seen[fault] for fault in ["dropped", "busy", "cut"])


def test_large_objects_are_read_in_ranges(proxy, tmp_path):
    x = np.random.default_rng(0).random((300, 4000), np.float32)
    members = [(f"{row}.npy", saved(lambda file, row=row: np.save(file, x[row]))) for row in range(300)]
    proxy.put("big/a.tar", write_tar(tmp_path / "a.tar", members).read_bytes())
    proxy.put("big/a.npz", saved(lambda file: np.savez(file, npy=x)))
    proxy.faults.extend(["cut", None, None, None])
    for url in ["s3://data/big/*.tar", "s3://data/big/a.npz", f"{proxy.url}/data/big/{{a,a}}.tar"]:
        for copy_bytes in [1 << 30, 0]:
            assert np.array_equal(load(url, proxy.env, copy_bytes=copy_bytes)["npy"], x)
    assert proxy.seen["ranged"] > 10


def test_parquet_in_place(proxy):
    table = pa.table({"x": range(1000), "label": [0, 1] * 500})
    proxy.put("a.parquet", saved(lambda file: pq.write_table(table, file, row_group_size=300)))
    assert load("s3://data/a.parquet", proxy.env, copy_bytes=0)["features"][:, 0].tolist() == list(range(1000))


def test_nothing_there(proxy):
    assert "s3://data/nothing: no object" in refusal("s3://data/nothing", proxy.env)


@pytest.mark.parametrize("layout", [coco_download, voc_devkit, yolo_roboflow])
def test_annotations_find_their_images(proxy, tmp_path, layout):
    root = f"s3://data/{layout.__name__}"
    for file in layout(tmp_path).rglob("*.*"):
        proxy.put(f"{layout.__name__}/{file.relative_to(tmp_path)}", file.read_bytes())
    named = [*tmp_path.rglob("instances_train*"), *tmp_path.rglob("train.txt"), *tmp_path.glob("data.yaml")]
    for url in [root, f"{root}/{named[0].relative_to(tmp_path)}"]:
        assert_clean(load(url, proxy.env, pipeline=AS_IS))


def test_keys_are_taken_as_written_and_folder_markers_are_passed_over(proxy):
    for folder, x in [("odd/run#1%41", 1), ("odd/run", 2), ("odd/run#1A", 3)]:
        proxy.put(f"{folder}/inner.csv/", "")
        proxy.put(f"{folder}/inner.csv/part.csv", f"x,label\n{x},a\n")
    assert load("s3://data/odd/run#1%41", proxy.env)["features"].tolist() == [[1]]


def test_a_web_server_that_knows_no_ranges_and_wants_a_query(tmp_path):
    class Server(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(tmp_path / ("a.npz" if path == "/a.npz?key=a%2Bb" else "absent"))

    x = np.random.default_rng(0).random((300, 4000), np.float32)
    np.savez(tmp_path / "a.npz", x=x)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        report = load(f"http://127.0.0.1:{server.server_port}/a.npz?key=a%2Bb", {})
        server.shutdown()
    assert np.array_equal(report["x"], x)
