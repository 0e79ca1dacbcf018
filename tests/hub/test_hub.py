"""`hf://` models and pretrained starters, from a hub on loopback and, where it can be reached, from the real one."""

import hashlib
import json
import shutil
import socket
import subprocess
import sys

import numpy as np
import onnx
import pytest
import safetensors.torch
import timm
import torch
from conftest import checked_output, cnn, command, export, mlp, onnxfit
from PIL import Image
from web_support import Handler, environment, serving

TOKEN = "hf_made_up_secret"
RESNET = "timm/resnet18.tv_in1k"


class Hub(Handler):
    """`server.files` are by `OWNER/NAME/FILE`. Large files redirect to `server.store`, as they do on the real hub."""

    def do_HEAD(self):
        self.do_GET()

    def serve(self):
        server, files = self.server, self.server.files
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            return self.refuse(401)
        if self.path.startswith("/api/models/") and server.lists:
            prefix = self.path.removeprefix("/api/models/").removesuffix("revision/main")
            names = [{"rfilename": name.removeprefix(prefix)} for name in files if name.startswith(prefix)]
            return self.answer(200, json.dumps({"siblings": names}).encode())
        if (body := files.get(self.path[1:].replace("/resolve/main/", "/"))) is None:
            return self.refuse(404)
        digest = hashlib.sha256(body).hexdigest()
        headers = {"X-Repo-Commit": server.commit, "ETag": f'"{digest}"'}
        if not self.path.endswith(".onnx"):
            return self.send_file(body, headers)
        server.store.files[f"/{digest}"] = body
        linked = {"X-Linked-ETag": f'"{digest}"', "X-Linked-Size": len(body), "ETag": None}
        self.answer(302, b"", headers | linked | {"Location": f"{server.store.url}/{digest}?signature={TOKEN}"})


@pytest.fixture
def hub(tmp_path):
    with serving() as store, serving(serve=Hub.serve, handler=Hub) as server:
        server.store, server.token, server.lists, server.commit = store, None, True, "a" * 40
        server.env = environment(tmp_path, HF_ENDPOINT=server.url, HF_HOME=str(tmp_path / "hf"))

        def run(*arguments, code=0, env=None, **options):
            words = command(*arguments, **options)
            done = subprocess.run(words, env=server.env | (env or {}), cwd=tmp_path, capture_output=True, text=True)
            assert done.returncode == code, done.stderr
            assert TOKEN not in done.stdout + done.stderr
            return done

        server.run = run
        yield server


@pytest.fixture
def case(make_case, hub):
    case = make_case(mlp)
    hub.files["me/net/onnx/model.onnx"] = case.model.read_bytes()
    hub.files["me/net/config.json"] = json.dumps({"id2label": dict(enumerate("vwxyz"))}).encode()
    return case


def closed_port():
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        return {"HF_ENDPOINT": f"http://127.0.0.1:{holder.getsockname()[1]}"}


def test_every_command_takes_a_model_from_the_hub_with_its_files(hub, case, tmp_path):
    proto = onnx.load(case.model)
    onnx.save(proto, tmp_path / "split.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    hub.files["me/net/onnx/model.onnx"] = (tmp_path / "split.onnx").read_bytes()
    hub.files["me/net/onnx/weights.bin"] = (tmp_path / "weights.bin").read_bytes()
    np.savez(tmp_path / "in.npz", x=case.inputs)
    expected = checked_output(case.model, case.inputs)

    hub.run("run", "hf://me/net", inputs="in.npz", outputs="out.npz")
    np.testing.assert_allclose(np.load(tmp_path / "out.npz")["y"], expected, atol=1e-5)
    rows = hub.run("predict", "hf://me/net/onnx/model.onnx", "in.npz").stdout.splitlines()
    assert [json.loads(row)["label"] for row in rows] == ["vwxyz"[at] for at in expected.argmax(1)]
    accuracy = json.loads(hub.run("eval", "hf://me/net", case.data, json=True).stdout)["accuracy"]
    assert accuracy == pytest.approx(np.mean(expected.argmax(1) == case.targets))
    assert "v, w, x, y, z" in hub.run("inspect", "hf://me/net").stdout
    assert len(hub.store.requests) == 1

    # The cache is the one that huggingface_hub reads, and Python takes the same references.
    program = (
        "import huggingface_hub, onnxfit; print(huggingface_hub.hf_hub_download('me/net', 'onnx/weights.bin'));"
        "onnxfit.Builder('hf://me/net'); print(onnxfit.evaluate('hf://me/net', 'data.npz')['accuracy'])"
    )
    env = hub.env | {"HF_HUB_OFFLINE": "1"}
    path, score = subprocess.check_output([sys.executable, "-c", program], env=env, cwd=tmp_path, text=True).split()
    assert (tmp_path / path).read_bytes() == hub.files["me/net/onnx/weights.bin"] and float(score) == accuracy


def test_a_run_resumes_after_the_hub_has_changed_and_the_cache_is_gone(hub, case, tmp_path):
    def train(out, **options):
        return hub.run("train", "hf://me/net", case.data, out=out, schedule="constant", threads=1, **options)

    train("whole", steps=8, workers=2)
    train("parts", steps=4, workers=2)
    assert len(hub.store.requests) == 1
    export(*cnn(3), tmp_path / "other.onnx")
    hub.files["me/net/onnx/model.onnx"], hub.commit = (tmp_path / "other.onnx").read_bytes(), "b" * 40
    assert "3, 14, 11" in hub.run("inspect", "hf://me/net").stdout
    shutil.rmtree(tmp_path / "hf")
    train("parts", steps=8, workers=2, resume=True)
    assert (tmp_path / "parts/last.onnx").read_bytes() == (tmp_path / "whole/last.onnx").read_bytes()


def test_the_token_goes_to_the_hub_alone(hub, case, tmp_path):
    hub.token = TOKEN
    for env in {}, {"HF_TOKEN": TOKEN + "_old"}:
        message = hub.run("inspect", "hf://me/net", code=2, env=env).stderr
        assert "401" in message and "HF_TOKEN" in message
    hub.run("inspect", f"hf://{TOKEN}@me/net", code=2)
    hub.run("inspect", "hf://me/net", code=2, env={"HF_TOKEN": f"{TOKEN}\n{TOKEN}"})
    hub.run("train", "hf://me/net", case.data, out="run", steps=2, env={"HF_TOKEN": TOKEN})
    assert [headers.get("Authorization") for _, headers in hub.store.requests] == [None]
    assert not any(TOKEN.encode() in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    (tmp_path / "hf/token").write_text(TOKEN + "\n")
    hub.run("inspect", "hf://me/net")


def test_a_missing_file_lists_the_choices(hub, case, tmp_path):
    model = hub.files.pop("me/net/onnx/model.onnx")
    assert "no ONNX file at all" in hub.run("train", "hf://me/net", case.data, out="run", code=2).stderr
    assert not (tmp_path / "run").exists()
    hub.files["me/net/small.onnx"] = model
    hub.run("inspect", "hf://me/net")
    hub.files["me/net/onnx/large.onnx"] = model
    for reference in "hf://me/net", "hf://me/net/medium.onnx":
        assert "small.onnx, onnx/large.onnx" in hub.run("inspect", reference, code=2).stderr
    hub.lists = False
    assert "hf://me/net/FILE" in hub.run("inspect", "hf://me/net", code=2).stderr
    hub.run("inspect", "hf://me/net/onnx/large.onnx")


def test_offline_the_cache_serves_or_the_message_says_what_to_download(hub, case):
    reference = "hf://me/net/onnx/model.onnx"
    for env, code in ({"HF_HUB_OFFLINE": "1"}, 2), (closed_port(), 1):
        assert "/me/net/resolve/main/onnx/model.onnx" in hub.run("inspect", reference, env=env, code=code).stderr
    assert not hub.requests
    online = hub.run("inspect", reference).stdout
    for env in {"HF_HUB_OFFLINE": "1"}, closed_port():
        assert hub.run("inspect", reference, env=env).stdout == online


def test_a_cut_download_goes_on_and_a_damaged_one_is_never_used(hub, case):
    def cut(handler):
        body = handler.server.files[handler.path.partition("?")[0]]
        start = int(handler.headers.get("Range", "bytes=0-")[6:-1])
        headers = {"Content-Length": len(body) - start, "Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}
        handler.close_connection = True
        handler.answer(206, body[start : min(start + 1000, end)], headers)

    def damage(handler):
        handler.send_file(handler.server.files[handler.path.partition("?")[0]][::-1])

    def restart(handler):
        body, handler.close_connection = handler.server.files[handler.path.partition("?")[0]], True
        handler.answer(200, body[: 500 + len(handler.server.requests) % 2], {"Content-Length": len(body)})

    end = 3000
    for hub.store.serve in damage, restart, cut:
        hub.run("inspect", "hf://me/net", code=1)
        hub.run("inspect", "hf://me/net", code=2, env={"HF_HUB_OFFLINE": "1"})
    end, hub.store.requests = 1 << 30, []
    hub.run("inspect", "hf://me/net")
    assert hub.store.requests[0][1]["Range"] == "bytes=3000-"


def timm_files(architecture, folder, **arguments):
    """A model with uneven statistics, saved by timm itself."""
    torch.manual_seed(0)
    module = timm.create_model(architecture, zero_init_last=False, **arguments)
    for _ in range(3):
        module(torch.randn(4, 3, 32, 32))
    timm.models._hub.save_for_hf(module, folder, safe_serialization=True)
    return module.eval()


@pytest.mark.parametrize(
    "architecture, classes", [("resnet18", 7), ("resnet18", 0), ("resnet26", 7), ("resnext50_32x4d", 3)]
)
def test_the_graph_of_a_resnet_computes_what_timm_does(hub, tmp_path, architecture, classes):
    module = timm_files(architecture, tmp_path / "net", num_classes=classes)
    images = torch.randn(2, 3, 45, 70)
    np.savez(tmp_path / "in.npz", image=images.numpy())
    hub.run("run", "net", inputs="in.npz", outputs="out.npz", threads=1)
    [ours], [graph] = np.load(tmp_path / "out.npz").values(), (tmp_path / "hf").rglob("model.onnx")
    expected = module(images).detach().numpy()
    for found in ours, checked_output(graph, images.numpy()):
        np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


def test_other_weights_are_refused(hub, tmp_path):
    module = timm_files("resnet18", tmp_path / "net")
    config, weights = (tmp_path / "net/config.json").read_text(), module.state_dict()
    hub.files["me/net/config.json"] = config.replace('"resnet18"', '"resnetblur18"').encode()
    hub.files["me/net/model.safetensors"] = (tmp_path / "net/model.safetensors").read_bytes()
    assert "no ONNX file at all" in hub.run("inspect", "hf://me/net", code=2).stderr
    for name in "layer1.0.se.fc1.weight", "layer2.0.bn1.bias":
        safetensors.torch.save_file(weights | {name: torch.zeros(3)}, tmp_path / "net/model.safetensors")
        assert name in hub.run("inspect", "net/model.safetensors", code=2).stderr


def photos(folder):
    random = np.random.default_rng(0)
    for name in "ab":
        (folder / name).mkdir(parents=True)
        for number in range(6):
            Image.fromarray(random.integers(0, 256, (80, 90, 3), np.uint8)).save(folder / name / f"{number}.jpg")
    return folder


def test_the_image_starter_offline_by_following_its_message(hub, tmp_path):
    data, env = photos(tmp_path / "photos"), {"HF_HUB_OFFLINE": "1"}
    message = hub.run("train", data, out="run", env=env, code=2).stderr
    assert not (tmp_path / "run").exists()
    timm_files("resnet18", tmp_path / "net")
    for url, _, place in map(str.split, message.splitlines()[1:]):
        assert url.startswith(f"{hub.url}/{RESNET}/resolve/main/")
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / "net" / url.rpartition("/")[2], place)
    notes = hub.run("train", data, out="run", steps=1, image_size=32, threads=1).stderr
    assert f"hf://{RESNET}, licence" in notes and "config.json" in notes and not hub.requests
    shutil.rmtree(tmp_path / "hf")
    assert "starter: ResNet-18" in hub.run("train", data, out="run", steps=2, resume=True, threads=1, env=env).stderr


def test_the_real_resnet_answers_as_in_timm(tmp_path):
    module = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    path = tmp_path / "waves.png"
    rows, columns = np.mgrid[:260, :300]
    waves = np.stack([np.sin(rows / 9), np.sin(columns / 14), np.sin((rows + columns) / 20)], -1)
    Image.fromarray((127 + 127 * waves).astype(np.uint8)).save(path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    score, label = module(transform(Image.open(path))[None]).softmax(1)[0].max(0)
    row = json.loads(onnxfit("predict", f"hf://{RESNET}", path, threads=1))
    assert int(row["label"]) == label and row["score"] == pytest.approx(score.item(), rel=0.05)


def test_the_real_text_starter_learns_from_a_few_sentences(tmp_path):
    things = {"animal": "dog cat horse cow sheep goat", "vehicle": "car bus train lorry van tram"}
    rows = [f"I saw a {thing} today,{kind}\n" for kind, names in things.items() for thing in names.split()]
    (tmp_path / "seen.csv").write_text("text,label\n" + "".join(rows))
    (tmp_path / "new.txt").write_text("I saw a pig today\nI saw a taxi today\n")
    onnxfit("train", tmp_path / "seen.csv", out=tmp_path / "run", steps=2, threads=1)
    answers = onnxfit("predict", tmp_path / "run/last.onnx", tmp_path / "new.txt").splitlines()
    assert [json.loads(answer)["label"] for answer in answers] == ["animal", "vehicle"]
