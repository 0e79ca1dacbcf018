"""The forms of data that programs hold give what their files do."""

import logging

import datasets
import numpy as np
import onnx
import onnxfit
import pandas as pd
import pytest
import torch
import torchvision
from conftest import cnn, mlp, weights
from PIL import Image
from torchvision import transforms
from torchvision.transforms import v2

QUIET = dict(progress=False, threads=1, epochs=2)
NAMES = np.array(["ash", "birch", "cedar", "elm", "fir"])


@pytest.fixture
def train(tmp_path):
    """Gives a run's scores and its last model."""
    folders = (tmp_path / f"run{number}" for number in range(100))

    def run(*arguments, **options):
        result = onnxfit.train(*arguments, out=next(folders), **QUIET | options)
        return result.metrics, result.last_model

    return run


def assert_same(one, other):
    assert one[0] == other[0]
    np.testing.assert_equal(weights(one[1]), weights(other[1]))


def answers(model, data):
    return [(row["label"], row["score"]) for row in onnxfit.predict(model, data)]


def table(rows=200):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, 3)).round(3), columns=["a", "b", "c"])
    return frame.assign(label=NAMES[frame.to_numpy().argmax(axis=1)])


@pytest.fixture
def photos(tmp_path):
    random = np.random.default_rng(0)
    for number in range(24):
        pixels = random.integers(0, 100, (14 + number, 11 + number % 5, 3)) + 150 * np.eye(3)[number % 3]
        (folder := tmp_path / "photos" / NAMES[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(pixels)).save(folder / f"{number:02}.png")
    return tmp_path / "photos"


def test_an_array_of_ids_is_no_feature_unless_the_model_asks_for_it(train):
    frame = table()
    arrays = {"x": np.float32(frame.iloc[:, :3]), "target": frame["label"].to_numpy()}
    assert_same(train(arrays | {"id": np.arange(200), "image_id": np.arange(200)}), train(arrays))
    b = onnxfit.Builder()
    rows = b.op("Gather", b.weight("table", np.zeros((200, 3), np.float32)), b.input("id", np.int64, [None]))
    b.output(b.add(rows, b.input("x", np.float32, [None, 3])))
    _, model = train(b.to_bytes(), arrays | {"id": np.arange(200)})
    assert [one.name for one in onnx.load(model).graph.input] == ["id", "x"]


@pytest.mark.parametrize(
    "column",
    [
        lambda frame: pd.period_range("2020-01", periods=200, freq="D"),
        lambda frame: pd.PeriodIndex([None if at % 9 == 0 else f"2020-{1 + at % 12}" for at in range(200)], freq="M"),
        lambda frame: pd.to_timedelta(np.arange(200) % 4, "D"),
        lambda frame: pd.to_timedelta(np.arange(200) % 5 * 90, "min"),
        lambda frame: pd.cut(frame["a"], [-1, 0, 1, 9]),
        lambda frame: pd.qcut(frame["a"], 3).astype("interval"),
    ],
)
def test_periods_durations_and_intervals_train_as_in_a_csv(train, tmp_path, column):
    frame = table()
    frame.insert(0, "when", column(frame))
    frame.to_csv(tmp_path / "table.csv", index=False)
    before = frame.copy()
    assert_same(train(frame), train(tmp_path / "table.csv"))
    pd.testing.assert_frame_equal(frame, before)


def test_intervals_may_be_the_classes(train):
    frame = table().drop(columns="label")
    _, model = train((frame, pd.cut(frame["a"], [-9, 0, 9])))
    assert {label for label, _ in answers(model, frame)} == {"(-9, 0]", "(0, 9]"}


def test_a_frames_paths_start_at_the_working_folder(train, make_case, photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    files, model = sorted(photos.rglob("*.png")), make_case(cnn).model
    frame = pd.DataFrame({"image": [f"photos/{file.parent.name}/{file.name}" for file in files]})
    frame["label"] = [file.parent.name for file in files]
    frame.to_csv("listed.csv", index=False)
    assert_same(train(model, frame), train(model, "listed.csv"))


def test_messages_show_no_temporary_path(train, caplog):
    with caplog.at_level(logging.INFO, "onnxfit"):
        _, model = train(table().assign(id=range(200))[["id", "a", "b", "label"]])
    assert any(line.startswith("data.parquet: left out `id`") for line in caplog.messages)
    assert 'data = "data.parquet"' in (model.parent / "config.toml").read_text()
    with pytest.raises(onnxfit.InputError, match=r"^model\.onnx"):
        train(b"no model", table())


class Listed(onnxfit.ChunkReader):
    def __init__(self, **columns):
        self.columns = columns

    def chunk_count(self):
        return 1

    def read_chunk(self, index):
        return self.columns


def test_samples_may_name_their_classes(train, make_case):
    case = make_case(mlp)
    x, y = case.inputs, NAMES[case.targets]
    expected, samples = train(case.model, (x, y)), list(zip(x, y.tolist(), strict=True))
    dicts = [{"x": one, "label": name, "path": f"{at}.wav"} for at, (one, name) in enumerate(samples)]
    for data in Listed(x=x, target=y), samples, torch.utils.data.Subset(samples, range(100)), dicts:
        assert_same(train(case.model, data), expected)
        assert answers(expected[1], data) == answers(expected[1], x)
        assert onnxfit.inspect(data)["target"]["classes"] == onnxfit.inspect((x, y))["target"]["classes"]
    assert_same(train(case.model, samples, val=samples[:9]), train(case.model, (x, y), val=[(x[:9], y[:9])]))
    with pytest.raises(onnxfit.InputError, match="record 1.*missing"):
        train(case.model, [samples[0], (x[1], None), *samples[2:]])


def test_samples_may_be_texts(train, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "bon": 1, "raté": 2}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "words.json"))
    b = onnxfit.Builder()
    rows = b.op("Gather", b.weight("table", np.eye(3, dtype=np.float32)), b.input("input_ids", np.int64, [None, None]))
    b.output(b.matmul(b.op("ReduceMax", rows, b.constant([1]), keepdims=0), b.weight("head", np.eye(3, 2, dtype="f"))))
    samples = [(f"{'très ' * at}{['bon', 'raté'][at % 2]} {at}", NAMES[at % 2]) for at in range(60)]
    scores, model = train(b.to_bytes(), samples, tokenizer=tmp_path / "words.json", epochs=30, lr=0.1)
    assert scores["accuracy"] == 1
    assert answers(model, samples) == answers(model, {"input": [text for text, _ in samples]})


@pytest.mark.parametrize("transform", [None, np.asarray, transforms.PILToTensor()], ids=["pillow", "hwc", "chw"])
def test_decoded_photographs_are_prepared_as_their_files_are(train, make_case, photos, transform):
    data = torchvision.datasets.ImageFolder(photos, transform, NAMES.__getitem__)
    model, options = make_case(cnn).model, dict(no_shuffle=True, val=photos, augment="none", batch_size=8)
    own = train(model, data, **options)
    assert_same(own, train(model, photos, **options))
    assert answers(own[1], data) == answers(own[1], photos)
    assert onnxfit.inspect(data)["input"]["size"] == [14, 11, 3]


@pytest.mark.parametrize("library", [transforms, v2])
def test_held_out_samples_are_scored_without_random_transforms(make_case, photos, tmp_path, library):
    def run(name, *steps):
        data = torchvision.datasets.ImageFolder(photos, library.Compose([*steps, transforms.ToTensor()]))
        options = dict(lr=0, optimizer="sgd", batchnorm="freeze", standardize=False, val=0.5, out=tmp_path / name)
        return onnxfit.train(model, torch.utils.data.Subset(data, range(24)), **options | QUIET)

    model, invert = make_case(cnn).model, library.RandomInvert(p=1)
    size = [dim.dim_value for dim in onnx.load(model).graph.input[0].type.tensor_type.shape.dim[2:]]
    varied = run("varied", library.RandomResizedCrop(size), library.RandomRotation(90), invert)
    plain = run("plain", library.Resize(max(size)), library.CenterCrop(size), invert)
    assert varied.metrics == plain.metrics and varied.loss != plain.loss


def test_a_test_part_is_scored_at_the_end(tmp_path):
    rows = table()
    parts = datasets.DatasetDict(
        {name: datasets.Dataset.from_pandas(part) for name, part in dict(train=rows[:150], test=rows[150:]).items()}
    )
    result = onnxfit.train(parts, out=tmp_path / "run", **QUIET)
    assert result.test_metrics == onnxfit.evaluate(result.best_model, rows[150:]) != result.best_metrics


def test_pillows_images_are_answered_as_their_files_are(train, make_case, photos, tmp_path):
    _, model = train(make_case(cnn).model, photos)
    image, exif = Image.open(next(photos.rglob("*.png"))), Image.Exif()
    exif[274] = 6
    clear = Image.merge("RGBA", [*image.split(), image.split()[0].point(lambda level: 255 * (level % 2))])
    files = [tmp_path / f"{number}.png" for number in range(4)]
    for file, one in zip(files, [image.convert("L"), image.convert("P"), clear, image], strict=True):
        one.save(file, **dict(exif=exif) if one is image else {})
    assert answers(model, [Image.open(file) for file in files]) == answers(model, files)
    assert answers(model, Image.open(files[0])) == answers(model, files[0])


def test_a_built_graph_takes_a_frame(train, tmp_path):
    b, frame = onnxfit.Builder(), table()
    b.output(y := b.matmul(b.input("x", np.float32, [None, 3]), b.weight("w", np.eye(3, dtype=np.float32))))
    b.set_loss(b.cross_entropy(y, b.input("target", np.int64, [None])))
    frame.to_csv(tmp_path / "table.csv", index=False)
    # The validation data lacks the first class.
    options = dict(optimizer=onnxfit.SGD(0.1), val=frame[frame["label"] != "ash"], batch_size=200)
    options["metrics"] = {"right": onnxfit.Metric(lambda output, target: np.mean(output.argmax(1) == target), "higher")}
    own = train(b, frame, **options)
    assert own[0]["right"] > 0.9
    assert own[0] == pytest.approx(train(b, tmp_path / "table.csv", **options)[0])
    del options["metrics"]
    assert train(b, frame, workers=2, **options)[0]["loss"] == pytest.approx(own[0]["loss"], rel=1e-5)


def test_a_loss_may_ask_for_shapes(train, make_case):
    def brier(b, output, target):
        assert (b.shape(output), b.shape(target), b.dtype(target)) == ((None, 3), (None,), np.int64)
        wanted = b.op("Gather", b.constant(np.eye(b.shape(output)[1], dtype=np.float32)), target)
        return b.mean_squared_error(b.op("Softmax", output), wanted)

    case = make_case(mlp, classes=3)
    scores, model = train(case.model, case.data, loss=brier, val=case.data, head="new")
    rows = onnxfit.predict(model, case.data, top_k=3)
    errors = [
        top["score"] - (top["label"] == y) for row, y in zip(rows, case.targets, strict=True) for top in row["top"]
    ]
    assert scores["loss"] == pytest.approx(np.mean(np.square(errors)), rel=1e-4)
    with pytest.raises(ZeroDivisionError):
        train(case.model, case.data, loss=lambda b, output, target: 1 // 0)


def test_a_hugging_face_data_set_trains_as_its_table_does(train):
    frame = table()
    data = datasets.Dataset.from_pandas(frame).class_encode_column("label")
    assert_same(train(data), train(frame))
    some = list(range(199, 0, -2))
    assert_same(train(data.select(some)), train(frame.iloc[some].reset_index(drop=True)))
    parts = datasets.DatasetDict(train=data.select(range(150)), validation=data.select(range(150, 200)))
    scores, model = train(parts)
    assert scores == onnxfit.evaluate(model, frame[150:])
    assert answers(model, data) == answers(model, frame)


def test_a_hugging_face_data_set_may_hold_images(train, make_case, photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    files, model = sorted(photos.rglob("*.png")), make_case(cnn).model
    columns = {"image": [f"photos/{file.parent.name}/{file.name}" for file in files]}
    data = datasets.Dataset.from_dict(columns | {"label": [file.parent.name for file in files]})
    options = dict(no_shuffle=True, val=photos, augment="none")
    assert_same(train(model, data.cast_column("image", datasets.Image()), **options), train(model, photos, **options))
