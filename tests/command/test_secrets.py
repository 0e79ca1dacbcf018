"""A secret is planted in each place that takes one, and looked for in all that onnxfit leaves or says."""

import base64
import copy
import multiprocessing
import pathlib
import pickle
import re
import subprocess
import sys

import detection_support
import onnxfit
import pytest
from conftest import command, export
from test_lost_work import ENDLESS, running
from torch import nn
from web_support import TABLE, Handler, environment, serving

SECRET = "s3cr3tT0ken"
# `{0}` is the host and the path.
URLS = {
    "query": f"http://{{0}}?expires=9&sig=a/{SECRET}",
    "password": f"http://me:{SECRET}@{{0}}",
    "user, bare query and fragment": f"http://{SECRET}@{{0}}?{SECRET}#{SECRET}",
    "unescaped": f"http://me:a/'{SECRET} {SECRET}@{{0}}?a=\"{SECRET} {SECRET}",
}


class Desk:
    """A folder to run commands in, and all that they have said."""

    def __init__(self, folder):
        self.folder, self.said = folder, []
        (folder / "temp").mkdir()
        self.env = environment(folder, TMPDIR=str(folder / "temp"), RUST_BACKTRACE="1")
        export(nn.Linear(2, 2), (2,), folder / "model.onnx")
        (folder / "local.csv").write_bytes(TABLE)

    def run(self, words, env=None):
        how = dict(cwd=self.folder, env=self.env | (env or {}), capture_output=True, text=True, timeout=120)
        done = subprocess.run(words, **how)
        self.said.append(done.stdout + done.stderr)
        return done

    def ok(self, *arguments, env=None, **options):
        done = self.run(command(*arguments, **options), env)
        assert done.returncode == 0, done.stderr
        return done.stderr

    def fails(self, *arguments, env=None, **options):
        done = self.run(command(*arguments, **options), env)
        assert done.returncode in (1, 2) and "panicked" not in done.stderr, (arguments, options, done.stderr)
        return done.stderr

    def assert_clean(self):
        assert not [text for text in self.said if SECRET in text]
        for path in self.folder.rglob("*"):
            assert SECRET not in str(path) and not (path.is_file() and SECRET.encode() in path.read_bytes()), path


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture(scope="module")
def server():
    def serve(request):
        path = request.path.partition("?")[0]
        if path == "/moved.csv":
            request.answer(302, headers={"Location": f"ftp://me:{SECRET}@127.0.0.1:1/?{SECRET}"})
        elif "?" not in request.path and "Authorization" not in request.headers or path == "/denied.csv":
            request.refuse(403)
        else:
            request.serve()

    with serving({"/a.csv": TABLE, "/": TABLE, "/bad.csv": TABLE + b"1,1e99,y\n" * 9, "/junk": b"\0"}, serve) as server:
        yield server


@pytest.mark.parametrize("form", URLS)
def test_every_command_that_succeeds(desk, server, form):
    url, nameless, bad = (URLS[form].format(server.host + path) for path in ("/a.csv", "/", "/bad.csv"))
    desk.ok("train", "model.onnx", nameless, steps=3)
    desk.ok("train", "model.onnx", url, val=url, steps=3, out="run", workers=2)
    desk.ok("train", "model.onnx", bad, val=bad, epochs=1, on_bad_sample="skip")
    for arguments in [("eval", "run/best.onnx", url), ("inspect", url), ("inspect", "run/best.onnx")]:
        desk.ok(*arguments)
        desk.ok(*arguments, json=True)
    desk.ok("predict", "run/best.onnx", url, bad, out="predicted", on_bad_sample="skip")

    assert "give `val` again" in desk.fails("train", "model.onnx", url, steps=6, out="run", resume=True)
    assert "give the whole URL again" in desk.fails("train", "model.onnx", url, config="run/config.toml")
    fresh = url.replace(SECRET, SECRET + "2")
    assert "resuming from step 3" in desk.ok("train", "model.onnx", fresh, val=fresh, steps=6, out="run", resume=True)
    desk.assert_clean()


@pytest.mark.parametrize("form", URLS)
def test_every_command_that_fails(desk, server, form):
    paths = ["/absent.csv", "/denied.csv", "/bad.csv", "/junk", "/{a,b}.csv", "/{a.csv", "/*.csv", "/model.onnx"]
    for url in [URLS[form].format(server.host + path) for path in paths] + [URLS[form].format("[::/a.csv")]:
        desk.fails("train", "model.onnx", url)
        desk.fails("train", "model.onnx", "local.csv", val=url)
        desk.fails("eval", "model.onnx", url)
        desk.fails("predict", "model.onnx", url)
        desk.run(command("inspect", url))

    url = URLS[form].format(f"{server.host}/a.csv")
    for option in ("labels", "tokenizer", "config", "out", "images", "no_such_option"):
        desk.fails("train", "model.onnx", "local.csv", **{option: url})
    for arguments in [
        (url,),
        ("train", url, "model.onnx"),
        ("train", url, "local.csv"),
        ("train", "model.onnx", "local.csv", url),
        ("train", "model.onnx", "local.csv", f"--steps={url}"),
        ("train", "model.onnx", url, "--target", "absent"),
        ("eval", "model.onnx", url, "--results", url),
        ("predict", "model.onnx", "local.csv", "--out", url),
        ("run", url, "--inputs", url, "--outputs", "out.npz"),
        ("run", "model.onnx", "--inputs", url, "--outputs", "out.npz"),
        ("run", "model.onnx", "--inputs", "local.csv", "--outputs", url),
        ("coco", url, url),
    ]:
        desk.fails(*arguments)
    desk.assert_clean()


def test_servers_that_fail_and_files_that_name_urls(desk, server):
    url = URLS["query"].format(f"{server.host}/a.csv")
    desk.fails("inspect", f"{server.url}/moved.csv?{SECRET}")
    desk.fails("inspect", url.replace("//", "/"))
    files = {
        "a.toml": f"val = '{url}'\nsteps = '{url}'",
        "b.toml": f"val = {url}",
        "c.csv": f"image,label\n{url}.png,a",
    }
    for name, text in files.items():
        (desk.folder / name).write_text(text)
        desk.fails("train", "model.onnx", *([name] if name.endswith("csv") else ["local.csv", "--config", name]))
        (desk.folder / name).unlink()
    desk.fails("inspect", f"me:{SECRET}@{server.host}/a.csv")
    desk.assert_clean()


def test_a_url_among_the_names_of_images(desk, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    truth = detection_support.write_shapes(folder, "shapes", 4)
    truth.write_text(truth.read_text().replace("shapes0.png", f"http://me:{SECRET}@localhost/0.png?sig={SECRET}"))
    model = detection_support.export(detection_support.classifier(), folder / "model.onnx")
    desk.ok("train", model, truth, out="run", steps=1, val="none", on_bad_sample="skip")
    desk.assert_clean()


@pytest.mark.parametrize("program", [command(), [sys.executable, "-m", "onnxfit"]], ids=["binary", "module"])
def test_the_command_lines_of_workers(desk, server, program):
    url = URLS["unescaped"].format(f"{server.host}/a.csv")
    words = command("train", "model.onnx", url, f"--val={url}", out="run", workers=3, **ENDLESS)
    with running(program + words[1:], desk.folder / "run", cwd=desk.folder, env=desk.env) as process:
        workers = pathlib.Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        desk.said += [pathlib.Path(f"/proc/{worker}/cmdline").read_text() for worker in workers]
        process.terminate()
        process.wait(60)
    assert [line.count(server.host) for line in desk.said] == [2, 2]
    desk.assert_clean()


def test_keys_in_the_environment(desk):
    quoting = type("Quoting", (Handler,), {"do_HEAD": Handler.do_GET, "do_POST": Handler.do_GET})
    key = base64.b64encode(SECRET.encode()).decode()
    for status in (400, 403):
        with serving(serve=lambda request, status=status: request.refuse(status), handler=quoting) as store:
            aws = dict(AWS_ENDPOINT_URL=store.url, AWS_ACCESS_KEY_ID=SECRET, AWS_SECRET_ACCESS_KEY=SECRET)
            azure = dict(
                AZURE_STORAGE_ACCOUNT_NAME="me", AZURE_STORAGE_ENDPOINT=store.url, AZURE_MSI_ENDPOINT=store.url
            )
            google = dict(GOOGLE_BASE_URL=store.url, GCE_METADATA_HOST=store.host, GCE_METADATA_IP=store.host)
            connection = f"AccountName=me;BlobEndpoint={store.url};"
            for url, env in [
                ("s3://b/data/", aws | dict(AWS_SESSION_TOKEN=SECRET)),
                (f"s3://{SECRET}:a/{SECRET}@b/a.csv", aws | dict(AWS_ENDPOINT_URL=f"http://me:{SECRET}@{store.host}")),
                ("az://box/data/", azure | dict(AZURE_STORAGE_SAS_TOKEN=f"sv=1&sig={SECRET}")),
                ("az://box/a.csv", azure | dict(AZURE_STORAGE_TOKEN=SECRET)),
                (f"az://box/a.csv?sv=1&sig={SECRET}", azure | dict(AZURE_STORAGE_ACCOUNT_KEY=key)),
                ("az://box/a.csv", azure | dict(AZURE_STORAGE_CONNECTION_STRING=f"{connection}AccountKey={SECRET}!")),
                ("gs://b/a.csv", google | dict(GOOGLE_SERVICE_ACCOUNT_KEY=f'"{SECRET}"')),
                ("gs://b/a.csv", google | dict(GOOGLE_SERVICE_ACCOUNT=f'{{"private_key": "{SECRET}"}}')),
                (f"{store.url}/a.csv", dict(HF_ENDPOINT=store.url, HF_TOKEN=SECRET)),
                (f"{store.url}/a.csv", dict(HTTP_PROXY=f"http://me:{SECRET}@{store.host}")),
            ]:
                desk.fails("train", "model.onnx", url, env=env)
            assert any(SECRET in f"{path}{headers}" for path, headers in store.requests)
    desk.assert_clean()


def test_a_run_that_stored_its_secrets_resumes_and_forgets_them(desk, server):
    url = URLS["query"].format(f"{server.host}/a.csv")
    desk.ok("train", "model.onnx", url, val=url, steps=3, out="run")
    # As release 0.1.0 wrote them.
    config = desk.folder / "run/config.toml"
    config.write_text(re.sub(r'http://[^"]*', url, config.read_text()))
    assert config.read_text().count(SECRET) == 2
    desk.fails("train", "model.onnx", url, out="run", resume=True, images=url, seed=5)
    assert "resuming from step 3" in desk.ok("train", "model.onnx", url, steps=6, out="run", resume=True)
    desk.assert_clean()


SCRIPT = """
import logging, os, pathlib, traceback
import numpy as np
import onnxfit

class Mean(onnxfit.Learner):
    def __init__(self):
        self.w, self.gradient = np.zeros((2, 2), np.float32)
    def parameters(self):
        return {"w": self.w}
    def gradients(self):
        return {"w": self.gradient}
    def accumulate(self, batch, step):
        return 1.0
    def apply(self, step):
        pass

class ShowsTemporaryFiles(onnxfit.Hook):
    def after_step(self, *_):
        print([path.read_bytes() for path in pathlib.Path(os.environ["TMPDIR"]).rglob("*") if path.is_file()])

if __name__ == "__main__":
    logging.basicConfig(level=logging.DEBUG)
    url, absent = os.environ["URL"], os.environ["URL"].replace("a.csv", "absent.csv")
    how = dict(steps=2, workers=2, hooks=[ShowsTemporaryFiles()])
    result = onnxfit.train("model.onnx", url, val=url, **how)
    print(result, result._repr_html_(), onnxfit.train(Mean(), onnxfit.Loader(url), lr=0.1, **how))
    print(onnxfit.evaluate(result.best_model, url), onnxfit.predict(result.best_model, url), onnxfit.inspect(url))
    for call in [
        lambda: onnxfit.train("model.onnx", absent),
        lambda: onnxfit.train("model.onnx", pathlib.Path(url)),
        lambda: onnxfit.train("model.onnx", url, steps=url),
        lambda: onnxfit.evaluate("model.onnx", absent),
        lambda: onnxfit.predict(url, url),
        lambda: onnxfit.inspect(absent),
        lambda: onnxfit.Loader(absent),
        lambda: onnxfit.Loader(url, split=url),
        lambda: onnxfit.Session(url),
        lambda: onnxfit.coco.Evaluator(url, "bbox"),
    ]:
        try:
            call()
        except Exception as error:
            traceback.print_exception(error)
            print("raised", repr(error))
"""


@pytest.mark.parametrize("form", ["query", "password"])
def test_python(desk, server, form):
    (desk.folder / "script.py").write_text(SCRIPT)
    done = desk.run([sys.executable, "script.py"], {"URL": URLS[form].format(f"{server.host}/a.csv")})
    assert done.returncode == 0 and done.stdout.count("raised ") == 10, done.stdout[-3000:] + done.stderr
    desk.assert_clean()


def test_a_loader_gives_its_secret_to_child_processes_alone(server):
    loader = onnxfit.Loader(URLS["query"].format(f"{server.host}/a.csv"), 50)
    assert SECRET not in f"{loader!r} {vars(loader)} {loader.state_dict()} {pickle.dumps(loader)}"
    with pytest.raises(onnxfit.InputError, match="give the whole URL again"):
        pickle.loads(pickle.dumps(loader))
    sent = pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(loader))
    assert len(list(sent)) == len(list(copy.deepcopy(loader))) == 4
