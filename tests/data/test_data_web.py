"""Web servers as they are, on loopback."""

import base64
import gzip
import io
import itertools

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest
from data_support import load, refusal, run, saved, write_tar
from web_support import TABLE, environment, serving

FEATURES = np.loadtxt(io.BytesIO(TABLE), delimiter=",", skiprows=1, usecols=(0, 1))
BOTH_WAYS = pytest.mark.parametrize("copy_bytes", [1 << 30, 0], ids=["copied", "in_place"])
TICKS = itertools.count()


@pytest.fixture
def env(tmp_path):
    return environment(tmp_path)


def chunked(request):
    parts = [TABLE[:100], TABLE[100:], b""]
    body = b"".join(b"%x\r\n%s\r\n" % (len(part), part) for part in parts)
    request.answer(200, body, {"Content-Length": None, "Transfer-Encoding": "chunked"})


def ends_by_closing(request):
    request.answer(200, TABLE, {"Content-Length": None, "Connection": "close"})


def refuses_ranges(request):
    request.refuse(400) if "Range" in request.headers else request.answer(200, TABLE)


def forbids_ranges(request):
    request.refuse(403) if "Range" in request.headers else request.answer(200, TABLE)


def hides_the_length(request):
    partial = "Range" in request.headers
    request.answer(206, TABLE[:1], {"Content-Range": "bytes 0-0/*"}) if partial else request.answer(200, TABLE)


def odd_date(request):
    request.send_file(TABLE, {"ETag": None, "Last-Modified": "2024-05-06T07:08:09Z"})


def two_mirrors(request):
    request.send_file(TABLE, {"ETag": f'"{next(TICKS) % 2}"'})


def a_new_tag_each_time(request):
    request.send_file(TABLE, {"ETag": f'"{next(TICKS)}"'})


def busy_and_cut(request):
    match len(request.server.requests) % 3:
        case 0:
            request.send_file(TABLE, {"ETag": '"same"'})
        case 1:
            request.refuse(503)
        case _:
            request.answer(200, TABLE[:500], {"Content-Length": len(TABLE), "Connection": "close", "ETag": '"same"'})


@BOTH_WAYS
@pytest.mark.parametrize(
    "serve",
    [
        chunked,
        ends_by_closing,
        refuses_ranges,
        forbids_ranges,
        hides_the_length,
        odd_date,
        two_mirrors,
        a_new_tag_each_time,
        busy_and_cut,
    ],
)
def test_habits(env, serve, copy_bytes):
    with serving(serve=serve) as server:
        assert np.array_equal(load(f"{server.url}/a.csv", env, copy_bytes=copy_bytes)["features"], FEATURES)


def test_a_transfer_that_goes_on_in_another_version_starts_over(env):
    old = TABLE.replace(b"-", b" ")

    def serve(request):
        if len(request.server.requests) == 1:
            request.answer(200, old[:500], {"Content-Length": len(old), "Connection": "close", "ETag": '"old"'})
        else:
            request.send_file(TABLE)

    with serving(serve=serve) as server:
        assert np.array_equal(load(f"{server.url}/a.csv", env)["features"], FEATURES)


def test_a_streamed_file_that_changes_is_an_error(env):
    def serve(request):
        request.send_file(TABLE if len(request.server.requests) < 6 else TABLE.replace(b"-", b" "))

    with serving(serve=serve) as server:
        done = run(f"{server.url}/a.csv", {"copy_bytes": 0}, env)
    assert done.returncode != 0 and "a.csv: it has changed" in done.stderr


@pytest.mark.parametrize("status", [403, 404])
def test_a_url_that_expires_is_no_bad_sample(env, status):
    with serving({"/a.csv": TABLE}) as server:
        load(f"{server.url}/a.csv", env, copy_bytes=0)
        last = 2 * len(server.requests)
        server.serve = lambda request: request.serve() if len(server.requests) < last else request.refuse(status)
        done = run(f"{server.url}/a.csv", {"copy_bytes": 0, "on_bad_sample": "skip"}, env)
    assert done.returncode == 1 and f"a.csv: the server answered {status}" in done.stderr


@BOTH_WAYS
def test_the_path_and_the_query_go_out_as_they_were_written(env, copy_bytes):
    folder, query = "/resolve/refs%2Fconvert%2Fparquet/a%20b", "?X-Amz-Signature=a%2Fb%2B&x=1"
    with serving({f"{folder}/{name}.csv": TABLE for name in ("0", "1")}) as server:
        for name, copies in [("0", 1), ("{0..1}", 2)]:
            report = load(f"{server.url}{folder}/{name}.csv{query}", env, copy_bytes=copy_bytes)
            assert np.array_equal(report["features"], np.tile(FEATURES, (copies, 1)))
        assert all(path.endswith(query) for path, _ in server.requests)
        assert "2.csv: the server answered 404" in refusal(f"{server.url}{folder}/{{0..2}}.csv", env)
        assert "cannot list" in refusal(f"{server.url}{folder}/*.csv", env)


def test_names_with_no_extension(env, tmp_path):
    table = pyarrow.csv.read_csv(io.BytesIO(TABLE))
    rows = "".join(f'{{"a": {a}, "b": {b}, "label": 0}}\n' for a, b in FEATURES)
    members = [(f"{index}.npy", saved(lambda file, row=row: np.save(file, row))) for index, row in enumerate(FEATURES)]
    files = {
        "/export": (TABLE, "features"),
        "/": (gzip.compress(TABLE), "features"),
        "/get.php": (rows.encode(), "features"),
        "/v1.2": (saved(lambda file: pyarrow.parquet.write_table(table, file)), "features"),
        "/arrays": (saved(lambda file: np.savez(file, x=FEATURES)), "x"),
        "/shard": (write_tar(tmp_path / "a.tar", members).read_bytes(), "npy"),
    }
    with serving({path: body for path, (body, _) in files.items()} | {"/login": b"\n<!DOCTYPE html>"}) as server:
        for path, (_, name) in files.items():
            assert np.array_equal(load(f"{server.url}{path}?format=any", env)[name], FEATURES), path
        server.files |= {"/part/1": TABLE, "/part/2": TABLE}
        assert len(load(f"{server.url}/part/{{1,2}}", env)["features"]) == 400
        assert "a web page" in refusal(f"{server.url}/login", env)


@pytest.mark.parametrize(
    ("user", "sent"),
    [
        ("me:p%40ss@", "Basic " + base64.b64encode(b"me:p@ss").decode()),
        ("me:a/b@", "Basic " + base64.b64encode(b"me:a/b").decode()),
        ("", "Bearer hf_made_up"),
    ],
)
def test_credentials_go_to_their_own_host_alone(env, user, sent):
    def moved(request):
        request.serve() if request.path == "/b.csv" else request.answer(302, headers={"Location": "b.csv"})

    def guarded(request):
        if request.headers["Authorization"] != sent:
            return request.refuse(401)
        request.answer(307, headers={"Location": f"{other.url}/a.csv" if request.path == "/moved" else "/moved"})

    with serving({"/b.csv": TABLE}, moved) as other, serving(serve=guarded) as server:
        hub = env | {"HF_TOKEN": "hf_made_up", "HF_ENDPOINT": server.url}
        assert np.array_equal(load(f"http://{user}{server.host}/a.csv?sig=1", hub)["features"], FEATURES)
        load(f"{other.url}/a.csv", hub)
        assert not any("Authorization" in headers or "Referer" in headers for _, headers in other.requests)
        assert "401" in refusal(f"{server.url}/a.csv", env | {"HF_TOKEN": "hf_made_up"})


def test_a_redirect_that_never_ends_and_an_empty_file(env):
    with serving(serve=lambda request: request.answer(302, headers={"Location": "/a.csv"})) as server:
        assert "redirects more than" in run(f"{server.url}/a.csv", {}, env).stderr
    with serving({"/a.csv": b""}) as server:
        assert "no rows" in refusal(f"{server.url}/a.csv", env)
