"""Keys, profiles, regions and policies of object stores, against mocks on loopback. botocore checks the signatures."""

import base64
import json
import re
import sys
from urllib.parse import parse_qs, unquote, urlsplit
from xml.sax.saxutils import escape

import pytest
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from data_support import load, refusal
from web_support import TABLE, Handler, environment, serving

ID, SECRET = "made-up-id", "made-up/secret"
KEYS = {"AWS_ACCESS_KEY_ID": ID, "AWS_SECRET_ACCESS_KEY": SECRET}
PROFILE_KEYS = f"aws_access_key_id = {ID}\naws_secret_access_key={SECRET}\n"
DATE = "Mon, 06 May 2024 07:08:09 GMT"


class Bucket(Handler):
    """The bucket `b` in `server.region`, of which the keys may read `data/*` alone."""

    do_HEAD = Handler.do_GET

    def signing_region(self):
        """`None` unless the signature is right."""
        pattern = rf".*Credential={ID}/\d+/(.*?)/s3/.*SignedHeaders=(.*?), ?Signature=(.*)"
        if not (parts := re.fullmatch(pattern, self.headers.get("Authorization", ""))):
            return None
        headers = {name: self.headers[name] for name in parts[2].split(";")}
        request = AWSRequest(self.command, self.server.url + self.path, headers=headers)
        request.context["timestamp"] = self.headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials(ID, SECRET), "s3", parts[1])
        expected = signer.signature(signer.string_to_sign(request, signer.canonical_request(request)), request)
        return parts[1] if parts[3] == expected else None

    def serve(self):
        server, url = self.server, urlsplit(self.path)
        prefix = parse_qs(url.query).get("prefix", [""])[0]
        key = unquote(url.path.removeprefix("/b").removeprefix("/"))
        region = server.region if server.is_public else self.signing_region()
        if region is None or not (key or prefix).startswith("data/"):
            self.refuse(403)
        elif region != server.region:
            self.answer(301, headers={"x-amz-bucket-region": server.region} if server.names_its_region else {})
        elif key in server.files:
            self.send_file(server.files[key], {"Last-Modified": DATE})
        elif key:
            self.refuse(404)
        else:
            rows = [
                f"<Contents><Key>{escape(key)}</Key><Size>{len(body)}</Size>"
                "<LastModified>2024-05-06T07:08:09Z</LastModified></Contents>"
                for key, body in server.files.items()
                if key.startswith(prefix)
            ]
            self.answer(200, f"<ListBucketResult>{''.join(rows)}</ListBucketResult>".encode())


@pytest.fixture
def bucket(tmp_path):
    with serving({"data/a.csv": TABLE, "data/b&c.csv": TABLE}, Bucket.serve, Bucket) as server:
        server.region, server.names_its_region, server.is_public = "us-east-1", False, False
        server.env = environment(tmp_path, AWS_ENDPOINT_URL=server.url)
        (tmp_path / ".aws").mkdir()
        yield server


def rows(url, env):
    return len(load(url, env)["features"])


def test_keys_that_are_limited_to_a_prefix(bucket):
    for url in ("s3://b/data", "s3://b/data/", "s3://b/data/*.csv"):
        assert rows(url, bucket.env | KEYS) == 400
    assert "s3://b/other.csv: the store answered 403 Forbidden (Refused)" in refusal(
        "s3://b/other.csv", bucket.env | KEYS
    )


def test_a_bucket_in_another_region(bucket):
    bucket.region, bucket.names_its_region = "eu-west-3", True
    assert rows("s3://b/data/", bucket.env | KEYS) == 400
    assert rows("s3://b/data/a.csv", bucket.env | KEYS | {"AWS_REGION": "us-west-2"}) == 200


def test_keys_that_are_no_paths(bucket):
    bucket.files |= {"data/logs//1.txt": b"x", "data//": b"", "data/./x": b"x", "data/Icon\t": b"x"}
    assert rows("s3://b/data/*.csv", bucket.env | KEYS) == 400
    bucket.files["data/more//c.csv"] = TABLE
    report = load("s3://b/data", bucket.env | KEYS)
    assert len(report["features"]) == 600 and "s3://b/data/more//c.csv, row 2" in report["origins"]
    for url in ("s3://b/data/more//c.csv", "s3://b/data/more//", "s3://b/data/more//*.csv"):
        assert rows(url, bucket.env | KEYS) == 200


def test_profiles(bucket, tmp_path):
    bucket.region = "eu-west-3"
    helper = tmp_path / "my keys.py"
    keys = dict(Version=1, AccessKeyId=ID, SecretAccessKey=SECRET, Expiration="2000-01-01T00:00:00+00:00")
    helper.write_text(f"#!{sys.executable}\nprint({json.dumps(keys)!r})")
    helper.chmod(0o755)
    (tmp_path / "aws").symlink_to(helper)
    region = "region = eu-west-3\n"
    (tmp_path / ".aws/credentials").write_text(f"[default]\n{PROFILE_KEYS}\n; a note\n[my work]\r\n{PROFILE_KEYS}")
    (tmp_path / ".aws/config").write_text(
        f"[default]\n{region}s3 =\n  region = nested\n[profile 'my work']\n{region}"
        f"[profile made]\n{region}credential_process = '{helper}' --for me\n"
        f"[profile sso]\n{region}sso_session = firm\n[profile broken]\ncredential_process = false\n"
    )
    assert rows("s3://b/data", bucket.env) == 400
    for name in ("my work", "made", "sso"):
        assert rows("s3://b/data/a.csv", bucket.env | {"AWS_PROFILE": name, "PATH": str(tmp_path)}) == 200
    assert "no AWS profile named `absent`" in refusal("s3://b/data", bucket.env | {"AWS_PROFILE": "absent"})
    assert "`false`, which gave none" in refusal("s3://b/data", bucket.env | {"AWS_PROFILE": "broken"})

    (tmp_path / ".aws/config").unlink()
    with serving() as empty:
        (tmp_path / "other").write_text(f"[default]\n{region}endpoint_url = {empty.url}\n")
        assert rows("s3://b/data", bucket.env | KEYS | {"AWS_CONFIG_FILE": str(tmp_path / "other")}) == 400


def test_with_no_keys_the_instance_is_asked_and_then_the_bucket_is_taken_for_public(bucket):
    keys = dict(AccessKeyId=ID, SecretAccessKey=SECRET, Token="made-up", Expiration="2100-01-01T00:00:00Z")
    roles = "/latest/meta-data/iam/security-credentials/"
    files = {"/latest/api/token": b"token", roles: b"role", f"{roles}role": json.dumps(keys).encode()}
    with serving(files, handler=type("Instance", (Handler,), {"do_PUT": Handler.do_GET})) as instance:
        env = bucket.env | {"AWS_EC2_METADATA_DISABLED": "false", "AWS_EC2_METADATA_SERVICE_ENDPOINT": instance.url}
        assert rows("s3://b/data", env) == 400
        files.clear()
        assert "no AWS keys were found" in refusal("s3://b/data", env)
        bucket.is_public = True
        assert rows("s3://b/data", env) == 400


@pytest.mark.parametrize(
    "field", ["AccountName=me;AccountKey=" + base64.b64encode(b"k").decode(), "SharedAccessSignature=sv=1&sig=k"]
)
def test_an_azure_connection_string(tmp_path, field):
    def serve(request):
        is_known = request.headers.get("Authorization", "").startswith("SharedKey me:") or "sig=k" in request.path
        is_found = is_known and request.path.startswith("/me/box/a.csv")
        request.send_file(TABLE, {"Last-Modified": DATE}) if is_found else request.refuse(403)

    with serving(serve=serve, handler=Bucket) as server:
        text = f"DefaultEndpointsProtocol=http;{field};BlobEndpoint={server.url}/me;"
        env = environment(tmp_path, AZURE_STORAGE_CONNECTION_STRING=text, AZURE_MSI_ENDPOINT=server.url)
        assert rows("az://box/a.csv", env) == 200
