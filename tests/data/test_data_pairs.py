"""Finding each image's mask or better version, and reading masks in any coding."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from conftest import command, onnxfit, refused
from PIL import Image, ImageDraw, ImageFilter
from pixel_support import UNet, built, exported, inspected, masks_beside_images, save, scene, trained, written

COLOURS = np.uint8([[0, 0, 0], [10, 200, 30], [250, 20, 90]])
VOC = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0], [224, 224, 192]])


def paletted(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def with_void(mask, value=255):
    return np.where(np.arange(mask.shape[1]) < 2, value, mask).astype(mask.dtype)


def fill(root, images, masks, numbers=range(4)):
    for number in numbers:
        image, mask = scene(number)
        save(image, root / images.format(number))
        save(mask * 100, root / masks.format(number))
    return root


def shares(description):
    counts = np.array([entry["count"] for entry in description["target"]["classes"]])
    return counts / counts.sum()


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("set/image/{}.tif", "set/label/{}.tif"),
        ("Img/a{}.JPG", "GT/A{}.bmp"),
        ("imgs/car_{}.jpg", "masks/car_{}_mask.gif"),
        ("images/img{:03}.png", "annotations/trimaps/mask{:03}.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("ash/Imgs/{}.jpg", "ash/Imgs/{}.png"),
        ("case{0}/scan.png", "case{0}/scan_seg.png"),
        ("images/{}_training.tif", "1st_manual/{}_manual1.gif"),
        ("Task1-2_Training_Input/ISIC_{}.jpg", "Task1_Training_GroundTruth/ISIC_{}_segmentation.png"),
        ("stills/{}.png", "labels/{}_L.png"),
        ("scans/{}.png", "outlines/{}.png"),
    ],
)
def test_each_image_finds_its_mask(tmp_path, images, masks):
    found = inspected(fill(tmp_path, images, masks))
    assert (found["form"], found["samples"], found["pairs"]["masks"]["classes"]) == ("pairs", 4, [0, 100, 200])


@pytest.mark.parametrize(
    ("images", "masks"),
    [
        ("PART/{}.png", "PARTannot/{}.png"),
        ("PART/images/{}.png", "PART/masks/{}.png"),
        ("img_dir/PART/{}.png", "ann_dir/PART/{}.png"),
        ("PART_images/{}.png", "PART_labels/{}.png"),
        ("leftImg8bit/PART/ulm/ulm_{}_leftImg8bit.png", "gtFine/PART/ulm/ulm_{}_gtFine_labelIds.png"),
    ],
)
def test_parts_may_number_their_files_alike(tmp_path, images, masks):
    for part, count in dict(train=4, val=3, test=2).items():
        fill(tmp_path / "set", images.replace("PART", part), masks.replace("PART", part), range(count))
    archive = shutil.make_archive(tmp_path / "set", "zip", tmp_path, "set")
    for data in (tmp_path / "set", archive):
        assert inspected(data)["splits"] == dict(train=4, validation=3, test=2)


def test_the_likeliest_of_several_targets_is_taken_and_the_rest_are_named(tmp_path):
    for number in range(4):
        image, mask = scene(number)
        save(image, tmp_path / f"leftImg8bit/a_{number}_leftImg8bit.png")
        for name, own in dict(labelIds=mask, color=COLOURS[mask], instanceIds=mask.astype(np.uint16) * 1000).items():
            save(own, tmp_path / f"gtFine/a_{number}_gtFine_{name}.png")
    save(image, tmp_path / "leftImg8bit/b_leftImg8bit.png")
    found = inspected(tmp_path)
    assert found["pairs"]["masks"]["classes"] == [0, 1, 2]
    assert [entry["reason"][:14] for entry in found["left_out"]] == ["images with no", "other targets,"]
    assert inspected(tmp_path, target="color")["pairs"]["masks"]["classes"] == [0, *COLOURS[1:].tolist()]


def test_options_settle_what_names_leave_open(tmp_path):
    fill(fill(tmp_path / "a", "images/{}.png", "masks_ann/{}.png"), "images/{}.png", "masks_bob/{}.png")
    assert "--target" in refused("inspect", tmp_path / "a")
    assert inspected(tmp_path / "a", target="masks_bob")["target"]["name"] == "masks_bob"
    fill(tmp_path, "here/{}.png", "there/{}.png")
    assert inspected(tmp_path / "there", images=tmp_path / "here")["pairs"]["masks"]["classes"] == [0, 100, 200]


def test_voc_has_lists_for_its_parts(tmp_path):
    for number in range(7):
        image, mask = scene(number)
        save(image, tmp_path / f"JPEGImages/2007_{number}.jpg")
        for folder in ("SegmentationClass", "SegmentationObject")[: 2 * (number < 5)]:
            save(VOC[with_void(mask, 3)], tmp_path / f"{folder}/2007_{number}.png")
    for name, numbers in {"Segmentation/train": "012", "Segmentation/val": "34", "Main/train": "3456"}.items():
        (tmp_path / "ImageSets" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"ImageSets/{name}.txt").write_text("".join(f"2007_{number}\r\n" for number in numbers))
    found = inspected(tmp_path)
    assert (found["splits"], found["target"]["name"]) == (dict(train=3, validation=2), "SegmentationClass")
    assert found["pairs"]["masks"] == dict(classes=[0, *VOC[1:3].tolist()], void=[VOC[3].tolist()])


@pytest.mark.parametrize("classes", [["clean", "dirty"], ["mask", "no_mask"], ["high", "low"], ["labels", "photos"]])
def test_classes_that_sound_like_pairs_stay_classes(tmp_path, classes):
    for number in range(12):
        save(scene(number)[0], tmp_path / f"{classes[number % 2]}/{number // 2}.jpg")
    assert [entry["name"] for entry in inspected(tmp_path)["target"]["classes"]] == classes


def test_the_same_photographs_in_a_class_called_mask_are_no_targets(tmp_path):
    for number in range(12):
        save(scene(number // 2)[0], tmp_path / f"{['face', 'mask'][number % 2]}/{number // 2}.png")
    assert inspected(tmp_path)["form"] == "images"


def test_drawings_are_taken_for_masks_only_if_they_show_their_images(tmp_path):
    for number in range(10):
        save(scene(number)[0], tmp_path / f"set/photo/{number}.png")
        drawing = Image.new("L", (48, 32), 255)
        ImageDraw.Draw(drawing).line(np.random.default_rng(100 + number).integers(2, 30, 6).tolist(), width=2)
        save(drawing, tmp_path / f"set/sketch/{number}.png")
    assert "give --task classify or --task semantic" in refused("inspect", tmp_path / "set")
    (tmp_path / "names.txt").write_text("photo\nsketch\n")
    for options in dict(task="classify"), dict(labels=tmp_path / "names.txt"):
        found = inspected(tmp_path / "set", **options)
        assert [entry["name"] for entry in found["target"]["classes"]] == ["photo", "sketch"]
    assert inspected(tmp_path / "set", task="semantic")["pairs"]["masks"]["classes"] == [0, 255]

    for number in range(10):
        outline = Image.fromarray(100 * scene(number)[1]).filter(ImageFilter.FIND_EDGES)
        save(np.array(outline) > 0, tmp_path / f"set/sketch/{number}.png")
    assert inspected(tmp_path / "set")["form"] == "pairs"


def test_files_beside_each_image_do_not_hide_the_pairs(tmp_path):
    for file in list(fill(tmp_path, "images/{}.png", "masks/{}.png").rglob("*.png")):
        for ending in ".png.aux.xml", ".pgw", ".prj":
            file.with_suffix(ending).write_text("<PAMDataset/>")
    assert inspected(tmp_path)["form"] == "pairs"


@pytest.mark.parametrize(
    ("image", "masks", "code"),
    [
        ("benign/benign ({}).png", ["benign/benign ({})_mask.png", "benign/benign ({})_mask_1.png"], np.copy),
        ("images/{}.png", ["masks/{}.png", "masks/{}-2.bmp"], lambda mask: 255 * np.uint8(~mask)),
        ("images/{}.png", ["masks/{}_0.png", "masks/{}_1.png"], lambda mask: paletted(np.uint8(mask))),
        (
            "c{0}/images/c{0}.png",
            ["c{0}/masks/e{0}f3.png", "c{0}/masks/9a{0}.png"],
            lambda mask: stencil(np.uint8(mask)),
        ),
        ("images/{}.png", ["masks/{}_mask.jpg", "masks/{}_mask2.jpg"], lambda mask: 255 * np.uint8(mask)),
    ],
)
def test_several_masks_of_an_image_are_merged(tmp_path, image, masks, code):
    for number in range(6):
        pixels, mask = scene(number, classes=2 + number % 2)
        for root in "apart", "whole":
            save(pixels, tmp_path / root / image.format(number))
        save(code(mask > 0), tmp_path / "whole" / masks[0].format(number))
        for label in range(1, 1 + mask.max()):
            save(code(mask == label), tmp_path / "apart" / masks[label - 1].format(number))
    apart, whole = inspected(tmp_path / "apart"), inspected(tmp_path / "whole")
    assert (apart["samples"], apart["pairs"], apart.get("left_out", [])) == (6, whole["pairs"], [])
    objects = np.mean([scene(number, classes=2 + number % 2)[1] > 0 for number in range(6)])
    assert min(shares(apart)) == pytest.approx(objects, abs=1e-3 if "jpg" in masks[0] else 1e-9)


@pytest.mark.parametrize("endings", [["_1", "_2"], ["_liver", "_spleen"]])
def test_masks_that_may_be_for_different_classes_are_not_merged(tmp_path, endings):
    for ending in endings:
        fill(tmp_path, "images/{}.png", "masks/{}" + f"{ending}.png")
    assert "has several masks" in refused("inspect", tmp_path)


def test_a_mask_that_has_lost_its_image_is_not_given_to_another(tmp_path):
    fill(fill(tmp_path, "images/{}.png", "masks/{}.png"), "images/{}_1.png", "masks/{}_1.png")
    (tmp_path / "images/2_1.png").unlink()
    assert [entry["reason"] for entry in inspected(tmp_path)["left_out"]] == ["targets with no image"]


def blurred(mask):
    return Image.fromarray(255 * np.uint8(mask > 0)).filter(ImageFilter.GaussianBlur(1))


def stencil(mask):
    return np.dstack([0 * mask] * 3 + [255 * np.uint8(mask > 0)])


INKS = np.uint8([[0, 0, 0, 0], [0, 0, 0, 255], [255, 0, 0, 255]])
CODINGS = {
    "indices": (np.copy, "png", [0, 1, 2]),
    "levels": (lambda mask: np.uint8([0, 127, 255])[mask], "bmp", [0, 127, 255]),
    "from one": (lambda mask: mask + 1, "pgm", [1, 2, 3]),
    "deep": (lambda mask: np.uint16([0, 500, 7100])[mask], "png", [0, 500, 7100]),
    "integers": (lambda mask: mask.astype(np.int32), "tif", [0, 1, 2]),
    "floats": (lambda mask: mask.astype(np.float32), "tif", [0, 1, 2]),
    "bits": (lambda mask: mask > 0, "png", [0, 255]),
    "palette": (paletted, "png", [0, 1, 2]),
    "palette in a gif": (paletted, "gif", [0, 1, 2]),
    "palette in a bmp": (paletted, "bmp", [0, 1, 2]),
    "palette in a tiff": (paletted, "tif", [0, 1, 2]),
    "colours": (COLOURS.__getitem__, "png", [0, *COLOURS[1:].tolist()]),
    "gray as colours": (lambda mask: np.dstack([mask] * 3), "png", [0, 1, 2]),
    "transparency": (stencil, "png", [0, 255]),
    "clear and black": (INKS.__getitem__, "png", [[0, 0, 0, 0], 0, [255, 0, 0]]),
    "soft edges": (blurred, "png", [0, 255]),
    "jpeg": (lambda mask: 255 * np.uint8(mask > 0), "jpg", [0, 255]),
}


@pytest.mark.parametrize("name", CODINGS)
def test_masks_are_read_and_written_in_their_coding(tmp_path, name):
    code, suffix, values = CODINGS[name]
    scenes = masks_beside_images(tmp_path / "set", sizes=[(64, 80)], code=code, suffix=suffix)
    truth = np.minimum([mask for _, mask in scenes], len(values) - 1)
    found = inspected(tmp_path / "set")
    assert found["pairs"]["masks"]["classes"] == values
    tolerance = 0.004 if name in ("soft edges", "jpeg") else 0
    np.testing.assert_allclose(shares(found), np.bincount(truth.flat) / truth.size, atol=tolerance)

    run = trained(tmp_path / "run", exported(built(UNet, 5), tmp_path / "m.onnx"), tmp_path / "set", steps=40, lr=0.03)
    [mask] = written(run / "last.onnx", tmp_path / "set/images/00.png", tmp_path / "out", "mask")
    table = INKS if "clear" in name else np.array([np.broadcast_to(value, np.shape(values[-1])) for value in values])
    assert (np.array(mask) == table[truth[0]]).mean() > 0.95
    if code is paletted:
        assert (np.array(mask.convert("RGB")) == COLOURS[np.array(mask)]).all()


@pytest.mark.parametrize("suffix", ["jpg", "webp"])
def test_lossy_colours_are_gathered(tmp_path, suffix):
    scenes = masks_beside_images(tmp_path, sizes=[(96, 128)], code=COLOURS.__getitem__, suffix=suffix)
    found, truth = inspected(tmp_path), np.array([mask for _, mask in scenes])
    np.testing.assert_allclose(found["pairs"]["masks"]["classes"][1:], COLOURS[1:], atol=6)
    np.testing.assert_allclose(shares(found), np.bincount(truth.flat) / truth.size, atol=0.01)


@pytest.mark.parametrize("levels", [[0, 15, 30], [100, 110, 120], [0, 15, 255]])
@pytest.mark.parametrize(("suffix", "blur"), [("jpg", 0), ("webp", 0), ("png", 0.6)])
def test_near_levels_stay_apart(tmp_path, levels, suffix, blur):
    def code(mask):
        return Image.fromarray(np.uint8(levels)[mask]).filter(ImageFilter.GaussianBlur(blur))

    truth = np.array([mask for _, mask in masks_beside_images(tmp_path, sizes=[(96, 128)], code=code, suffix=suffix)])
    found = inspected(tmp_path)
    np.testing.assert_allclose(found["pairs"]["masks"]["classes"], levels, atol=2)
    np.testing.assert_allclose(shares(found), np.bincount(truth.flat) / truth.size, atol=0.015)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_a_wide_blur_adds_no_class(tmp_path, suffix):
    def code(mask):
        return Image.fromarray(255 * mask).filter(ImageFilter.GaussianBlur(12))

    masks_beside_images(tmp_path, count=4, sizes=[(384, 384)], classes=2, code=code, suffix=suffix)
    assert inspected(tmp_path)["pairs"]["masks"]["classes"] == [0, 255]


@pytest.mark.parametrize("levels", [[0, 2, 255], [0, 3, 23]])
def test_levels_that_jpeg_would_merge_are_refused(tmp_path, levels):
    masks_beside_images(tmp_path, sizes=[(96, 128)], code=np.uint8(levels).__getitem__, suffix="jpg")
    assert "save the original masks as PNG" in refused("inspect", tmp_path)


def softened(levels, how):
    def code(mask):
        image = Image.fromarray(np.uint8(levels)[mask])
        if isinstance(how, str):
            return image.resize((image.width * 3 // 2, image.height * 3 // 2), Image.Resampling[how])
        return image.filter(ImageFilter.GaussianBlur(how))

    return code


@pytest.mark.parametrize("levels", [[0, 1, 255], [0, 100, 104], [0, 2, 4], [100, 104, 108]])
@pytest.mark.parametrize("how", [2, "BILINEAR", "LANCZOS"])
def test_blurred_masks_of_near_levels_are_refused(tmp_path, levels, how):
    masks_beside_images(tmp_path, count=4, sizes=[(96, 128)], code=softened(levels, how))
    assert "only by the nearest neighbour" in refused("inspect", tmp_path)


@pytest.mark.parametrize(("suffix", "blur", "level"), [("jpg", 0, 2), ("png", 1, 2), ("jpg", 0, 128)])
def test_tiny_objects_beside_white_do_not_vanish(tmp_path, suffix, blur, level):
    def code(mask):
        mask = np.uint8(255 * (mask == 1))
        mask[-13:-6, -13:-6] = level
        return Image.fromarray(mask).filter(ImageFilter.GaussianBlur(blur))

    masks_beside_images(tmp_path, sizes=[(192, 256)], code=code, suffix=suffix)
    assert "which may be another class" in refused("inspect", tmp_path)
    (tmp_path / "classes.txt").write_text("ground\ndisc\n")
    assert inspected(tmp_path)["pairs"]["masks"]["classes"] == [0, 255]


def test_blurred_specks_are_no_objects(tmp_path):
    def code(mask):
        mask = np.uint8(255 * (mask == 1))
        mask[-6, -6] = 255
        return Image.fromarray(mask).filter(ImageFilter.GaussianBlur(2))

    masks_beside_images(tmp_path, sizes=[(192, 256)], code=code)
    assert inspected(tmp_path)["pairs"]["masks"]["classes"] == [0, 255]


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("blur", [16, 30])
def test_a_very_wide_blur_is_read_right_or_refused(tmp_path, suffix, blur):
    masks_beside_images(tmp_path, count=4, sizes=[(192, 256)], code=softened([0, 255, 255], blur), suffix=suffix)
    done = subprocess.run(command("inspect", tmp_path, json=True), capture_output=True, text=True)
    if done.returncode == 0:
        assert len(json.loads(done.stdout)["pairs"]["masks"]["classes"]) == 2
    else:
        assert done.returncode == 2 and "save the original masks" in done.stderr


def test_layers_are_no_blur(tmp_path):
    def layers(mask):
        rows, columns = np.indices(mask.shape)
        return np.uint8(np.digitize(rows + columns // 5, [20, 32, 35, 50, 53, 70]))

    masks_beside_images(tmp_path, sizes=[(96, 128)], code=layers)
    assert inspected(tmp_path)["pairs"]["masks"]["classes"] == list(range(7))


@pytest.mark.parametrize(
    ("suffix", "form"),
    [("png", "RGBA"), ("tif", "RGBA"), ("png", "P")],
)
def test_clear_and_black_stay_apart_whatever_else_a_file_holds(tmp_path, suffix, form):
    masks = [scene(number)[1] for number in range(6)]
    masks = [masks[0] % 2, masks[1] // 2 * 2, masks[2].clip(1), 0 * masks[3], *masks[4:]]
    for number, mask in enumerate(masks):
        image = Image.fromarray(INKS[mask])
        save(scene(number)[0], tmp_path / f"images/{number}.png")
        save(image.quantize(4) if form == "P" else image, tmp_path / f"masks/{number}.{suffix}")
    assert [entry["count"] for entry in inspected(tmp_path)["target"]["classes"]] == list(np.bincount(np.ravel(masks)))


def test_clear_is_black_where_no_mask_has_both(tmp_path):
    backgrounds = iter([0, 1] * 4)
    masks_beside_images(tmp_path, code=lambda mask: INKS[np.where(mask, 2, next(backgrounds))])
    assert inspected(tmp_path)["pairs"]["masks"]["classes"] == [0, [255, 0, 0]]


def test_a_name_for_each_value_makes_white_a_class(tmp_path):
    data, names = tmp_path / "set", tmp_path / "names.txt"
    masks_beside_images(data, code=np.uint8([0, 1, 255]).__getitem__)
    assert inspected(data)["pairs"]["masks"] == dict(classes=[0, 1], void=[255])
    names.write_text("soil\nweed\ncrop\n")
    model = exported(built(UNet, 5), tmp_path / "m.onnx")
    run = trained(tmp_path / "run", model, data, labels=names, steps=40, lr=0.03)
    [mask] = written(run / "last.onnx", data / "images/00.png", tmp_path / "out", "mask")
    assert np.mean(np.array(mask) == np.array(Image.open(data / "masks/00.png"))) > 0.95
    scores = [
        json.loads(onnxfit("eval", run / "last.onnx", data, json=True, **own)) for own in ({}, dict(labels=names))
    ]
    assert scores[0] == scores[1] and scores[0]["miou"] > 0.9
    for text in "soil\nweed\ncrop\n", "0 soil\n1 weed\n255 crop\n":
        (data / "classes.txt").write_text(text)
        assert inspected(data)["pairs"]["masks"] == dict(classes=[0, 1, 255])


@pytest.mark.parametrize("levels", [[0, 1, 2], [0, 127, 255]])
def test_classes_with_no_names_are_answered_by_their_values(tmp_path, levels):
    masks_beside_images(tmp_path / "set", code=np.uint8(levels).__getitem__)
    run = trained(tmp_path / "run", exported(built(UNet, 3), tmp_path / "m.onnx"), tmp_path / "set", steps=40, lr=0.03)
    row = json.loads(onnxfit("predict", run / "last.onnx", tmp_path / "set/images/00.png"))
    assert sorted(entry["label"] for entry in row["classes"]) == levels


def test_palettes_that_differ_from_file_to_file_are_colours(tmp_path):
    orders = iter([[0, 1, 2], [2, 0, 1]] * 4)
    masks_beside_images(tmp_path, code=lambda mask: paletted(np.uint8(np.argsort(o := next(orders)))[mask], COLOURS[o]))
    assert inspected(tmp_path)["pairs"]["masks"] == dict(classes=[0, *COLOURS[1:].tolist()])


@pytest.mark.parametrize(
    ("name", "text", "code"),
    [
        ("classes.txt", "soil\nweed\ncrop row\n", np.copy),
        ("_classes.csv", "Pixel Value, Class\n0, soil\n1, weed\n2, crop row", with_void),
        (
            "class_dict.csv",
            "Field trial\nname,r,g,b\nsoil,0,0,0\nweed,10,200,30\ncrop row,250,20,90\n",
            COLOURS.__getitem__,
        ),
        ("labelmap.txt", "# label:color_rgb::\nsoil:0,0,0::\nweed:10,200,30::\ncrop row:250,20,90::\n", paletted),
        ("classes.csv", "Class\nsoil\nweed\ncrop row\n", np.copy),
        ("classes.csv", "note;count;id;name\nok;7;0.0;soil\nok;7;1.0;weed\nsee 2;9;2.0;crop row\n", np.copy),
        ("classes.txt", "0,soil,0,0,0\n5,weed,10,200,30\n9,crop row,250,20,90\n", np.uint8([0, 5, 9]).__getitem__),
        ("label_colors.txt", "0 0 0\tsoil\n10 200 30\tweed\n250 20 90\t\tcrop row\n", COLOURS.__getitem__),
        ("class_dict.csv", "b,g,r,name\n0,0,0,soil\n30,200,10,weed\n90,20,250,crop row\n", COLOURS.__getitem__),
        ("classes.csv", 'soil,"(0, 0, 0)"\nweed,#0ac81e\n"crop row","(250, 20, 90)"\n', COLOURS.__getitem__),
        ("codes.txt", "soil\nweed\ncrop row\nVoid\n", lambda mask: with_void(mask, 3)),
    ],
)
def test_a_file_beside_the_masks_names_the_classes(tmp_path, name, text, code):
    masks_beside_images(tmp_path, code=code)
    (tmp_path / name).write_text(text, encoding="utf-8-sig")
    assert [entry["name"] for entry in inspected(tmp_path)["target"]["classes"]] == ["soil", "weed", "crop row"]


@pytest.mark.parametrize("names", [["soil", "grade 1", "grade 2"], ["soil", "row 2", "weed"]])
def test_a_number_may_be_part_of_a_name(tmp_path, names):
    masks_beside_images(tmp_path)
    for lines in ["__ignore__", *names], ["id,name", *(f"{at},{name}" for at, name in enumerate(names))]:
        (tmp_path / "labels.txt").write_text("\n".join(lines))
        assert [entry["name"] for entry in inspected(tmp_path)["target"]["classes"]] == names


@pytest.mark.parametrize("text", ["value\n0\n1\n2\n", "id,name\n0,\n1,\n2,\n", "0,soil\n?,weed\n2,crop\n3,road\n"])
def test_a_list_with_gaps_shifts_no_name(tmp_path, text):
    masks_beside_images(tmp_path)
    (tmp_path / "classes.csv").write_text(text)
    assert [entry["name"] for entry in inspected(tmp_path)["target"]["classes"]] == ["0", "1", "2"]


@pytest.mark.parametrize(("contents", "cause"), [(b"\x89PNG\r\n\x1a\nxx", "cannot be decoded"), (None, "9x48")])
def test_a_bad_mask_is_named_before_training_or_skipped(tmp_path, contents, cause):
    masks_beside_images(tmp_path / "set")
    bad = tmp_path / "set/masks/05.png"
    bad.write_bytes(contents) if contents else save(np.zeros((9, 48), np.uint8), bad)
    arguments = ("train", exported(built(UNet, 3), tmp_path / "m.onnx"), tmp_path / "set")
    message = refused(*arguments, out=tmp_path / "run")
    assert str(bad) in message and cause in message and not (tmp_path / "run").exists()
    onnxfit(*arguments, out=tmp_path / "run", epochs=1, on_bad_sample="skip", val="none")


def coded(root, code, name=lambda number: f"{number}.png", **options):
    for number in range(8):
        image, mask = scene(number)
        save(image, root / f"images/{number}.png")
        (root / "masks").mkdir(exist_ok=True)
        Image.fromarray(code(mask.copy(), number)).save(root / "masks" / name(number), **options)
    return root


def test_no_class_disappears_from_awkward_masks(tmp_path):
    def rare(mask, number):
        mask[5:7, 5:7] = 3
        return mask

    def line(mask, number):
        colours = COLOURS[mask]
        colours[10:12] = 0, 0, 255
        return colours

    def classes(root):
        return inspected(root)["pairs"]["masks"]["classes"]

    assert classes(coded(tmp_path / "a", rare, lambda number: f"{number}.{'png' if number else 'jpg'}")) == [0, 1, 2, 3]
    assert len(classes(coded(tmp_path / "b", line, "{}.jpg".format, quality=95, subsampling=0))) == 4
    assert classes(coded(tmp_path / "c", lambda mask, _: np.uint8([0, 29, 255])[mask])) == [0, 29, 255]
    mixed = coded(tmp_path / "d", lambda mask, number: np.uint8(mask > 0) * (255 if number % 2 else 1))
    assert "some masks hold 0 and 1, and others 0 and 255" in refused("inspect", mixed)
    noisy = coded(tmp_path / "e", lambda mask, _: mask, "{}.jpg".format)
    assert "whose noise cannot be told from classes" in refused("inspect", noisy)


def test_masks_in_another_coding_are_not_read_by_the_old_one(tmp_path):
    indices = coded(tmp_path / "indices", lambda mask, _: with_void(mask))
    white, ones = (coded(tmp_path / str(top), lambda mask, _, top=top: np.uint8(mask > 0) * top) for top in (255, 1))
    lossy = coded(tmp_path / "lossy", lambda mask, _: np.uint8(mask > 0) * 255, "{}.jpg".format)
    model = exported(built(UNet, 3), tmp_path / "unet.onnx")
    onnxfit("train", model, indices, out=tmp_path / "first", steps=1)
    onnxfit("train", tmp_path / "first/last.onnx", white, out=tmp_path / "second", steps=1)
    assert '"void"' not in onnxfit("inspect", tmp_path / "second/last.onnx", json=True)
    assert "its value 1 is none of" in refused("train", model, lossy, val=ones, out=tmp_path / "third")


def test_pairs_of_floats_on_another_scale_are_not_taken_for_classes(tmp_path):
    random = np.random.default_rng(0)
    for number in range(8):
        clean = scene(number)[0][..., 0].astype(np.float32) * 4
        for name, levels in dict(clean=clean, noisy=clean + random.normal(0, 20, clean.shape)).items():
            (tmp_path / name).mkdir(exist_ok=True)
            Image.fromarray(levels.astype(np.float32)).save(tmp_path / f"{name}/{number}.tif")
    assert "scale the pairs to 0 to 1" in refused("inspect", tmp_path)
