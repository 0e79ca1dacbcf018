"""The part that is held out: copies stay together, as do groups; time and classes are minded."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from conftest import logged, onnxfit, predictions, refused, weights
from data_support import load, pipeline
from onnx_support import evaluate, messages, node, noise, recorded, write_model
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

SMALL = dict(pipeline=pipeline(8, 8))


def linear(folder, *shape, outputs=2):
    nodes = [node("Flatten", "x", "f"), node("Gemm", "f w b", "y")]
    stored = dict(w=noise(1, int(np.prod(shape)), outputs, scale=0.01), b=np.zeros(outputs, np.float32))
    return write_model(folder / "model.onnx", nodes, {"x": ["n", *shape]}, {"y": ["n", outputs]}, stored)


def training(data, *shape, **options):
    """The messages of a short run of a linear model."""
    return messages("train", linear(data.parent, *shape), data, **dict(out=data.parent / "run", steps=2) | options)


def held_rows(folder, table, share=0.2, **settings):
    table.to_csv(folder / "a.csv", index=False)
    origins = load(folder / "a.csv", held_out=share, **settings)["origins"]
    return table.index.isin([int(origin.split()[-1]) - 2 for origin in origins])


def held_files(root, share=0.2, **settings):
    return [origin.rsplit("/", 1)[1] for origin in load(root, held_out=share, **SMALL, **settings)["origins"]]


def numbers(rows, width=3):
    table = pd.DataFrame(noise(0, rows, width), columns=list("abcdef")[:width])
    return table.assign(label=np.where(table.a > 0, "p", "q"))


def scene(random, side=96):
    """Blobs of several sizes, as in a photograph."""
    layers = [Image.fromarray(random.integers(0, 256, (cells, cells, 3), np.uint8)) for cells in (3, 6, 12)]
    return Image.fromarray(np.uint8(np.mean([layer.resize((side, side), Image.BICUBIC) for layer in layers], 0)))


def save(image, root, index, name):
    folder = root / ["heads", "tails"][index % 2]
    folder.mkdir(parents=True, exist_ok=True)
    image.save(folder / name)


def as_jpeg(image):
    image.save(file := io.BytesIO(), "JPEG", quality=50)
    return Image.open(file)


CHANGES = {
    "same": lambda image: image,
    "jpeg": as_jpeg,
    "resized": lambda image: image.resize((60, 50)),
    "cropped": lambda image: image.crop((6, 2, 94, 90)),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "mirrored": ImageOps.mirror,
    "gray": ImageOps.grayscale,
    "several": lambda image: as_jpeg(ImageOps.mirror(image.crop((4, 4, 92, 92)).resize((64, 64)))),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_image_and_its_copy_stay_together(tmp_path, change):
    random = np.random.default_rng(0)
    for index in range(40):
        save(image := scene(random), tmp_path, index, f"{index}_a.png")
        save(CHANGES[change](image), tmp_path, index, f"{index}_b.png")
    held = held_files(tmp_path, 0.5)
    assert len(held) == 40 and len({name.split("_")[0] for name in held}) == 20


def test_the_frames_of_a_video_stay_together(tmp_path):
    random = np.random.default_rng(0)
    for index in range(10):
        view = np.asarray(scene(random, 128))
        for frame in range(12):
            pixels = view[frame : frame + 96, 2 * frame : 2 * frame + 96] + random.normal(0, 4, (96, 96, 3))
            save(Image.fromarray(np.uint8(pixels.clip(0, 255))), tmp_path, index, f"{index}_{frame}.jpg")
    held = held_files(tmp_path, threads=1)
    assert len(held) == 24 and len({name.split("_")[0] for name in held}) == 2
    assert held_files(tmp_path, threads=3) == held


def test_roboflows_copies_are_told_by_name(tmp_path):
    random = np.random.default_rng(0)
    for index in range(20):
        for copy in range(3):
            save(scene(random, 32), tmp_path, index, f"{index}_jpg.rf.{index * 3 + copy:032x}.jpg")
    held = held_files(tmp_path)
    assert len(held) == 12 and len({name.split("_")[0] for name in held}) == 4


def test_copies_are_found_among_too_many_images_to_compare_all(tmp_path):
    random = np.random.default_rng(0)
    images = np.kron(random.integers(30, 200, (2200, 8, 8)), np.ones((2, 2)))
    both = np.uint8(np.concatenate([images, 1.2 * images[:, :, ::-1] + random.normal(0, 2, images.shape)]))
    (tmp_path / "images-idx3-ubyte").write_bytes(np.array([0x803, *both.shape], ">u4").tobytes() + both.tobytes())
    rows = [int(origin.split()[-1]) for origin in load(tmp_path, held_out=0.1, **SMALL)["origins"]]
    assert len(rows) == 440 and len({row % 2200 for row in rows}) == 220


def test_different_pictures_of_one_kind_are_no_copies(tmp_path):
    random = np.random.default_rng(0)
    for index in range(60):
        image, (x, y) = Image.new("L", (64, 64), 120), random.integers(4, 30, 2)
        ImageDraw.Draw(image).rectangle((x, y, x + 24, y + 24) if index % 2 else (0, 8, 12, 56), 230)
        pixels = np.asarray(image) + random.normal(0, 8, (64, 64))
        save(Image.fromarray(np.uint8(pixels.clip(0, 255))), tmp_path / "set", index, f"{index}.png")
    log = training(tmp_path / "set", 3, 8, 8)
    assert "copies" not in log and "alike" not in log and "54 samples to train on and 6 to" in log


def test_labels_that_can_only_be_learnt_by_heart_score_as_chance(tmp_path):
    random = np.random.default_rng(0)
    for index in range(150):
        image = Image.fromarray(random.integers(20, 236, (8, 8, 3), np.uint8)).resize((32, 32), Image.NEAREST)
        for suffix in ("", " (1)", " (2)"):
            save(image, tmp_path / "set", index, f"{index}{suffix}.png")
    log = messages("train", linear(tmp_path, 3, 16, 16), tmp_path / "set", out=tmp_path / "run", epochs=10)
    assert "450 samples are copies or near copies, in 150 groups" in log
    assert evaluate(tmp_path / "run/last.onnx", tmp_path / "set")["accuracy"] > 0.9
    assert logged(tmp_path / "run", "eval")[-1]["metrics"]["accuracy"] < 0.85


def test_classes_that_are_one_picture_each_still_get_a_split(tmp_path):
    for index in range(40):
        save(Image.new("RGB", (8, 8), 200 * (index % 2)), tmp_path / "set", index, f"{index}.png")
    log = training(tmp_path / "set", 3, 8, 8)
    assert "some lie on both sides" in log and "36 samples to train on and 4 to" in log


def test_equal_rows_stay_together_whatever_their_ids_and_targets(tmp_path):
    table = pd.concat([numbers(50)] * 4, ignore_index=True).assign(label=["p", "q", "q", "p", "q"] * 40)
    table.insert(0, "id", range(200))
    table.loc[:49, "label"] = "p"
    held = held_rows(tmp_path, table)
    assert held.sum() == 40 and not set(table.a[held]) & set(table.a[~held])


def test_equal_arrays_stay_together(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.tile(noise(0, 40, 5, 9), (3, 1, 1)), target=noise(1, 120))
    held = load(tmp_path / "a.npz", held_out=0.1)["x"]
    assert len(held) == 12 and len(np.unique(held, axis=0)) == 4


def test_a_few_discrete_inputs_are_all_trained_on(tmp_path):
    table = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (200, 3)), columns=list("abc"))
    table = table.assign(label=table.a ^ table.b)
    held = held_rows(tmp_path, table)
    assert held.sum() == 40 and len(table[~held].drop_duplicates()) == 8
    assert "equal rows are no copies" in training(tmp_path / "a.csv", 3)


@pytest.mark.parametrize("seed", range(3))
def test_each_class_gives_its_share_and_a_rare_one_is_on_both_sides(tmp_path, seed):
    labels = np.random.default_rng(seed).permutation(["a"] * 150 + ["b"] * 47 + ["c"] * 2 + ["d"])
    table = numbers(200).assign(label=labels)
    assert table.label[held_rows(tmp_path, table, 0.1, seed=seed)].value_counts().to_dict() == dict(a=14, b=5, c=1)


def test_a_rare_label_among_several_is_on_both_sides(tmp_path):
    table = numbers(100).assign(label=["a", "b", "a|b", "b|a"] * 24 + ["a", "b", "a|c", "b|c"])
    assert table.label[held_rows(tmp_path, table, 0.1)].str.contains("c").sum() == 1


@pytest.mark.parametrize("share", ["0.25", "25%"])
def test_a_share_is_held_out_and_a_resume_keeps_it(tmp_path, share):
    pd.concat([numbers(40)] * 2).to_csv(data := tmp_path / "a.csv", index=False)
    steady = dict(val=share, schedule="constant", warmup=0)
    assert "60 samples to train on and 20 to" in training(data, 3, out=tmp_path / "whole", steps=6, **steady)
    training(data, 3, **steady)
    assert "held-out share" in refused(
        "train", tmp_path / "model.onnx", data, out=tmp_path / "run", resume=True, val=0.5
    )
    training(data, 3, steps=6, resume=True)
    whole, resumed = (weights(tmp_path / name / "last.onnx") for name in ("whole", "run"))
    assert all(np.array_equal(whole[name], resumed[name]) for name in whole)


def test_a_share_in_a_configuration_replaces_the_datas_own_part(tmp_path):
    (tmp_path / "set").mkdir()
    numbers(50)[:40].to_csv(tmp_path / "set/train.csv", index=False)
    numbers(50)[40:].to_csv(tmp_path / "set/val.csv", index=False)
    (tmp_path / "a.toml").write_text("val = 0.2\n")
    log = training(tmp_path / "set", 3, config=tmp_path / "a.toml")
    assert "32 samples to train on and 8 to" in log and "own parts are unused" in log


@pytest.mark.parametrize("patients", [np.arange(100) % 20, [f"P{row // 5}" for row in range(100)]])
def test_a_group_stays_together_and_is_no_input(tmp_path, patients):
    table = numbers(100).rename(columns=dict(label="ill")).assign(patient=patients)
    held = held_rows(tmp_path, table, group="patient")
    assert held.sum() == 20 and not set(table.patient[held]) & set(table.patient[~held])
    training(tmp_path / "a.csv", 3, group="Patient")
    model = tmp_path / "run/last.onnx"
    assert (recorded(model)["columns"], recorded(model)["target"]) == (["a", "b", "c"], "ill")
    assert len(predictions(model, tmp_path / "a.csv")) == 100 and "accuracy" in evaluate(model, tmp_path / "a.csv")


def test_an_array_gives_the_groups(tmp_path):
    np.savez(tmp_path / "a.npz", signal=noise(0, 60, 4), subject=np.arange(60) // 12, target=np.arange(60) % 2)
    assert "48 samples to train on and 12 to" in training(tmp_path / "a.npz", 4, group="subject")
    assert len(predictions(tmp_path / "run/last.onnx", tmp_path / "a.npz")) == 60


@pytest.mark.parametrize("columns", [["file_name", "site"], ["site", "name"], ["file_name", "label", "site"]])
def test_a_table_beside_images_gives_the_groups(tmp_path, columns):
    random, rows = np.random.default_rng(0), []
    for index in range(40):
        save(scene(random, 16), tmp_path, index, f"{index}.png")
        path = f"{['heads', 'tails'][index % 2]}/{index}.png"
        rows.append(dict(file_name=path, name=f"{index}.png", label="xy"[index % 3 % 2], site=index // 8))
    pd.DataFrame(rows)[columns].to_csv(tmp_path / "metadata.csv", index=False)
    held = held_files(tmp_path, group="site")
    rows = [int(name.split()[-1]) - 2 if "row" in name else int(name.split(".")[0]) for name in held]
    assert len(rows) == 8 and len({row // 8 for row in rows}) == 1


@pytest.mark.parametrize("spelling", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y %H:%M", None])
def test_the_latest_rows_are_held_out(tmp_path, spelling):
    days = pd.Timestamp("2023-11-01") + pd.to_timedelta(np.random.default_rng(0).permutation(100) // 2, "D")
    table = numbers(100).assign(day=days.strftime(spelling) if spelling else days.dayofyear)
    held = held_rows(tmp_path, table, time="day")
    assert held.sum() == 20 and days[held].min() > days[~held].max()


def test_the_groups_that_began_last_are_held_out(tmp_path):
    table = numbers(100).assign(user=np.arange(100) % 10, second=np.arange(100) * 0.5)
    assert set(table.user[held_rows(tmp_path, table, group="user", time="second")]) == {8, 9}


def test_a_late_copy_of_an_early_row_is_on_neither_side(tmp_path):
    table = numbers(100).assign(id=range(100))
    table.loc[[95, 96], ["a", "b", "c"]] = table.loc[[3, 4], ["a", "b", "c"]].values
    table.to_csv(tmp_path / "a.csv", index=False)
    assert "90 samples to train on and 8 to" in training(tmp_path / "a.csv", 3, time="id")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(val=1.5), "between 0 and 1"),
        (dict(val="0%"), "between 0 and 1"),
        (dict(val="none", group="site"), "--val can only be one"),
        (dict(val="other.csv", time="a"), "--val can only be one"),
        (dict(group="place"), "no such column"),
        (dict(group="label"), "`label` is the target"),
        (dict(group="site"), "only one value"),
        (dict(time="site"), "row 2: `site`: expected a date or a number"),
        (dict(time="due"), "cannot be told apart"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(tmp_path, options, cause):
    numbers(20).assign(site="north", due=["01/02/2024", "03/04/2024"] * 10).to_csv(tmp_path / "a.csv", index=False)
    assert cause in refused("train", linear(tmp_path, 3), tmp_path / "a.csv", out=tmp_path / "run", **options)


def test_the_copies_that_the_users_split_shares_are_named_and_not_trained_on(tmp_path):
    random = np.random.default_rng(0)
    for index in range(10):
        save(image := scene(random), tmp_path / "set/train", index, f"{index}.png")
        save(ImageOps.mirror(image) if index < 2 else scene(random), tmp_path / "set/val", index, f"{index}.jpg")
    log = training(tmp_path / "set", 3, 8, 8)
    assert "2 of the 10 held-out samples are copies" in log and "val/tails/1.jpg of " in log
    assert "8 samples to train on and 10 to" in log

    numbers(50)[:40].to_csv(tmp_path / "a.csv", index=False)
    numbers(50)[37:].to_csv(tmp_path / "b.csv", index=False)
    log = training(tmp_path / "a.csv", 3, val=tmp_path / "b.csv", out=tmp_path / "other")
    assert "3 of the 13 held-out samples are copies" in log and "b.csv, row " in log
    numbers(50)[:37].to_csv(tmp_path / "c.csv", index=False)
    training(tmp_path / "c.csv", 3, val=tmp_path / "b.csv", out=tmp_path / "clean")
    np.testing.assert_equal(*(weights(tmp_path / name / "last.onnx") for name in ("other", "clean")))


def in_parts(folder, **parts):
    folder.mkdir()
    for name, table in parts.items():
        table.to_csv(folder / f"{name}.csv", index=False)
    return folder


def test_copies_stay_where_leaving_them_out_would_help_nobody(tmp_path):
    log = training(in_parts(tmp_path / "same", train=numbers(40), val=numbers(40)), 3, out=tmp_path / "a")
    assert "40 samples to train on" in log and "flatters the score" in log
    numbers(40)[:9].to_csv(tmp_path / "some.csv", index=False)
    log = training(tmp_path / "same/train.csv", 3, val=tmp_path / "some.csv", out=tmp_path / "b")
    assert "40 samples to train on" in log and "flatters the score" in log

    random = np.random.default_rng(0)
    for index in range(10):
        save(image := scene(random), tmp_path / "alike/train", index, f"{index}.png")
        save(as_jpeg(image) if index < 6 else scene(random), tmp_path / "alike/val", index, f"{index}.png")
    log = training(tmp_path / "alike", 3, 8, 8, out=tmp_path / "d")
    assert "10 samples to train on" in log and "6 of the 10 held-out samples" in log

    table = pd.DataFrame(np.random.default_rng(0).integers(0, 12, (900, 3)), columns=list("abc"))
    table["label"] = np.where(table.a > 5, "p", "q")
    log = training(in_parts(tmp_path / "few", train=table[:700], val=table[700:]), 3, out=tmp_path / "c")
    assert "700 samples to train on" in log and "equal by chance" in log


def test_the_test_part_picks_nothing_and_scores_the_best_model(tmp_path):
    rows, run = numbers(130), tmp_path / "run"
    data = in_parts(tmp_path / "set", train=rows[:103], test=rows[100:])
    assert "90 samples to train on and 10 to" in training(data, 3, steps=6, eval_every=2)
    training(in_parts(tmp_path / "alone", train=rows[:100]), 3, steps=6, eval_every=2, out=tmp_path / "other")
    assert (run / "best.onnx").read_bytes() == (tmp_path / "other/best.onnx").read_bytes()
    assert json.loads((run / "test-scores.json").read_text()) == evaluate(run / "best.onnx", data / "test.csv")
    assert not (tmp_path / "other/test-scores.json").exists()
    said = onnxfit("train", linear(tmp_path, 3), data, steps=8, out=run, resume=True)
    assert "best.onnx  test: loss " in said.splitlines()[-1]

    assert "was trained on" in messages("eval", tmp_path / "other/best.onnx", tmp_path / "alone")
    assert "was trained on" not in messages("eval", run / "best.onnx", data)


def test_a_bad_image_is_reported_by_the_run(tmp_path):
    random = np.random.default_rng(0)
    for index in range(20):
        save(scene(random, 16), tmp_path / "set", index, f"{index}.png")
    (tmp_path / "set/tails/19.png").write_bytes(b"no image")
    model = linear(tmp_path, 3, 8, 8)
    assert "19.png: " in refused("train", model, tmp_path / "set", out=tmp_path / "first", epochs=1)
    assert "19.png: " in training(tmp_path / "set", 3, 8, 8, on_bad_sample="skip", steps=20)
