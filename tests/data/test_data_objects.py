"""COCO, VOC and YOLO data as labelling tools write it, with masks against pycocotools."""

import json

import numpy as np
import pytest
from data_support import class_names, load, pipeline, refusal
from PIL import Image
from pycocotools import mask as rle

HEIGHT, WIDTH = 40, 64
AS_IS = pipeline(HEIGHT, WIDTH)
NAMES = ["ant", "bee & co"]
# For each image, its objects: a class and two corners.
SCENES = {"a": [(0, 4, 6, 20, 30), (1, 30, 2, 64, 12)], "b": [], "c": [(1, 8, 8, 16, 38)]}


def write(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, Image.Image):
        contents.save(path)
    else:
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def write_images(folder, extension="png"):
    for shade, name in enumerate(SCENES):
        write(folder / f"{name}.{extension}", Image.new("L", (WIDTH, HEIGHT), 100 * shade))


def coco(file_name="{}.png", **changes):
    images, annotations = [], []
    for number, (name, objects) in enumerate(SCENES.items()):
        images.append(dict(id=9 - number, file_name=file_name.format(name), height=HEIGHT, width=WIDTH))
        for label, x1, y1, x2, y2 in objects:
            annotations.append(dict(image_id=9 - number, category_id=[3, 17][label], bbox=[x1, y1, x2 - x1, y2 - y1]))
    categories = [dict(id=17, name=NAMES[1]), dict(id=3, name=NAMES[0])]
    return dict(images=images, annotations=annotations, categories=categories) | changes


def xml(name, objects, size=(WIDTH, HEIGHT)):
    def element(label, *corners):
        box = "".join(f"<{tag}>{at}</{tag}>" for tag, at in zip(["xmin", "ymin", "xmax", "ymax"], corners, strict=True))
        part = "<part><name>head</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
        return f"<object>\n<name> {NAMES[label].replace('&', '&amp;')} </name><bndbox>{box}</bndbox>{part}</object>\n"

    heading = f"<filename>C:\\old\\{name}.png</filename><size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f'<annotation verified="yes">{heading}\n{"".join(element(*entry) for entry in objects)}</annotation>\n'


def voc(folder, names="{}.xml", **options):
    for name, objects in SCENES.items():
        write(folder / names.format(name), xml(name, objects, **options))


def yolo(folder, newline="\n"):
    for name, objects in SCENES.items():
        boxes = [(c, (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1) for c, x1, y1, x2, y2 in objects]
        rows = [f"{c} {x / WIDTH} {y / HEIGHT} {w / WIDTH} {h / HEIGHT}{newline}" for c, x, y, w, h in boxes]
        if rows:
            write(folder / f"{name}.txt", "".join(rows))


def coco_download(root):
    for part in ["train2017", "val2017"]:
        write_images(root / part)
        for kind in ["instances", "person_keypoints"]:
            write(root / f"annotations/{kind}_{part}.json", json.dumps(coco()))
    return root


def coco_roboflow(root):
    for part in ["train", "valid"]:
        write_images(root / part)
        write(root / part / "_annotations.coco.json", json.dumps(coco(), indent=1))
    return root


def coco_windows(root):
    write_images(root / "images", "PNG")
    return write(root / "result.json", json.dumps(coco("D:\\Work\\images\\{}.png"), indent=1).encode("utf-16"))


def coco_with_no_sizes(root):
    write_images(root / "images/default")
    images = [image | dict(height=0, width=0) for image in coco()["images"]]
    return write(root / "annotations/instances_default.json", json.dumps(coco(images=images)))


def voc_devkit(root):
    write_images(root / "VOC2007/JPEGImages")
    voc(root / "VOC2007/Annotations")
    for part, text in dict(train="a\r\nb\r\n\r\nc", val="c\n", trainval="a\n", ant_train="a  1\nb -1\n").items():
        write(root / f"VOC2007/ImageSets/Main/{part}.txt", text)
    return root


def voc_renamed_with_no_sizes(root):
    write_images(root / "images")
    voc(root / "annotations", "label_{}.XML", size=(0, 0))
    return root


def voc_beside(root):
    for part in ["train", "valid"]:
        write_images(root / part)
        voc(root / part)
    return root


def yolo_ultralytics(root):
    for part in ["train", "val"]:
        write_images(root / "images" / part)
        yolo(root / "labels" / part)
    settings = "path: ../datasets/gone\ntrain: images/train  # comment\nval: images\\val\ntest:\n"
    return write(root / "bugs.yaml", settings + "names:\n  1: bee & co\n  0: ant\ndownload: |\n  import os\n")


def yolo_roboflow(root):
    for part in ["train", "valid"]:
        write_images(root / part / "images")
        yolo(root / part / "labels", "\r\n")
    parts = "".join(f"{key}: ../{part}/images\n" for key, part in dict(train="train", val="valid", test="test").items())
    write(root / "data.yaml", f"\ufeff{parts}nc: 2\nnames: {NAMES}\nroboflow:\n  version: [1, [2]]\n")
    return root


def yolo_list(root):
    write_images(root / "obj")
    yolo(root / "obj")
    write(root / "train.txt", "".join(f"data/obj/{name}.png\n" for name in SCENES))
    return write(root / "data.yml", f"train: [train.txt]\nnames: {NAMES}\n")


def yolo_listed_parts(root, parts):
    for part in parts:
        write_images(root / "obj" / part[::-1])
        yolo(root / "obj" / part[::-1])
        write(root / f"{part}.txt", "".join(f"data/obj/{part[::-1]}/{name}.png\n" for name in SCENES))


def yolo_cvat(root):
    yolo_listed_parts(root, ["Train", "Validation"])
    write(root / "data.yaml", f"Train: Train.txt\nValidation: Validation.txt\nnames: {NAMES}\npath: .\n")
    return root


def yolo_darknet(root):
    yolo_listed_parts(root, ["train", "valid"])
    write(root / "obj.names", "\n".join(NAMES))
    return root


def yolo_one_part(root):
    return yolo_roboflow(root) / "valid"


def yolo_label_studio(root):
    write_images(root / "images")
    yolo(root / "labels")
    write(root / "classes.txt", "\n".join(NAMES))
    return root


def objects_of(report):
    rows = zip(report["target"], report["target/boxes"], report["target/counts"], strict=True)
    return [np.column_stack([labels, boxes])[:count] for labels, boxes, count in rows]


def assert_clean(report, scenes=SCENES):
    assert class_names(report) == NAMES
    for ours, objects in zip(objects_of(report), scenes.values(), strict=True):
        np.testing.assert_allclose(ours, np.reshape(objects, (-1, 5)), atol=1e-4)
    np.testing.assert_array_equal(report["image"][:, 0, 0, 0], [100 * list(SCENES).index(name) for name in scenes])


def faults(report):
    return [f"{fault['count']} {fault['what']}" for fault in report["description"]["objects"]["faults"]]


@pytest.mark.parametrize(
    ("layout", "splits"),
    [
        *[(layout, 2) for layout in [coco_download, coco_roboflow, voc_devkit, voc_beside]],
        *[(layout, 2) for layout in [yolo_ultralytics, yolo_roboflow, yolo_cvat, yolo_darknet]],
        *[(layout, 1) for layout in [coco_windows, coco_with_no_sizes, voc_renamed_with_no_sizes]],
        *[(layout, 1) for layout in [yolo_list, yolo_label_studio, yolo_one_part]],
    ],
)
def test_every_layout_gives_the_same_objects(tmp_path, layout, splits):
    report = load(layout(tmp_path / "set"), pipeline=AS_IS)
    assert_clean(report)
    assert len(report["description"]["splits"]) == splits
    summary = report["description"]["objects"]
    assert (summary["image_size"], summary["most_in_an_image"], summary["has_masks"]) == ([40, 64], 2, False)
    assert (report["target"][1] == -100).all()


def test_lists_of_a_voc_folder(tmp_path):
    lists = voc_devkit(tmp_path) / "VOC2007/ImageSets/Main"
    assert_clean(load(lists / "train.txt", pipeline=AS_IS))
    assert_clean(load(lists / "ant_train.txt", pipeline=AS_IS), {"a": SCENES["a"]})


def test_images_elsewhere(tmp_path):
    write_images(tmp_path / "far/away")
    file = write(tmp_path / "set/truth.json", json.dumps(coco()))
    assert "a.png, was not found; --images" in refusal(file, pipeline=AS_IS)
    assert_clean(load(file, pipeline=AS_IS, images=str(tmp_path / "far/away")))


def test_yolo_labels_apart_from_their_images_or_names(tmp_path):
    write_images(tmp_path / "far/away")
    yolo(tmp_path / "set/labels")
    options = dict(pipeline=AS_IS, images=str(tmp_path / "far/away"))
    assert "no names for their classes" in refusal(tmp_path / "set", **options)
    write(tmp_path / "set/classes.txt", "\n".join(NAMES))
    assert_clean(load(tmp_path / "set", **options))
    write(tmp_path / "set/classes.txt", "#2 screw\nnut\n")
    assert class_names(load(tmp_path / "set", **options)) == ["#2 screw", "nut"]


def test_two_names_never_lead_to_one_image(tmp_path):
    write_images(tmp_path)
    assert "both lead to" in refusal(write(tmp_path / "truth.json", json.dumps(coco("{}/a.png"))), pipeline=AS_IS)


def test_odd_boxes_are_counted_and_not_trained_on(tmp_path):
    write_images(tmp_path)
    truth = coco()
    odd = [[5, 5, 0, 9], [5, 5, -3, 2], [70, 5, 9, 9], [-6, 30, 16, 20]]
    truth["annotations"] += [dict(image_id=8, category_id=3, bbox=box) for box in odd]
    truth["annotations"] += [dict(image_id=8, category_id=3, bbox=[0, 0, 9, 9], iscrowd=1)]
    truth["annotations"] += [dict(image_id=55, category_id=3, bbox=[0, 0, 9, 9])]
    report = load(write(tmp_path / "truth.json", json.dumps(truth)), pipeline=AS_IS)
    assert_clean(report, SCENES | {"b": [(0, 0, 30, 10, 40)]})
    starts = ["1 annotation(s) of an image", "2 box(es) with no area", "1 box(es) outside", "1 box(es) partly outside"]
    assert all(fault.startswith(start) for fault, start in zip(faults(report), starts, strict=True))
    assert report["description"]["objects"]["crowds"] == 1


def test_a_category_that_only_heads_the_others_gives_up_its_name(tmp_path):
    write_images(tmp_path)
    truth = coco(categories=[dict(id=0, name="ant"), *coco()["categories"]])
    assert class_names(load(write(tmp_path / "a.json", json.dumps(truth)), pipeline=AS_IS)) == ["ant (0)", *NAMES]


@pytest.mark.parametrize(
    ("layout", "file", "contents", "cause"),
    [
        (voc_beside, "train/c.xml", xml("c", SCENES["c"])[:-14], "c.xml, line 4: the file is cut short"),
        (voc_beside, "train/c.xml", xml("c", [(0, 1, 2, "x", 4)]), 'c.xml, object 1: <xmax> is "x"'),
        (voc_beside, "train/c.xml", xml("c", [], (HEIGHT, WIDTH)), "64 wide and 40 high, but"),
        (voc_beside, "train/c.xml", "<annotation>" + "<a>" * 10_000, "nested more than 32 deep"),
        (voc_beside, "train/c.png", "text", "c.png: it is not a JPEG"),
        (voc_beside, "train/c.png", None, "c.png, was not found"),
        (yolo_roboflow, "train/labels/c.txt", "\n2 .5 .5 .1 .1", "c.txt, line 2: class 2 is out of range"),
        (yolo_roboflow, "train/labels/c.txt", "0 20 20 10 10", "are not pixels"),
        (yolo_roboflow, "train/labels/c.txt", "0 .5 .5 .1", "found 4 numbers"),
        (yolo_roboflow, "train/labels/c.txt", "0 .5 nan .1 .1", '"nan" is not a number'),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_a_bad_sample_is_named_or_skipped(tmp_path, layout, file, contents, cause):
    data = layout(tmp_path)
    (tmp_path / file).unlink() if contents is None else write(tmp_path / file, contents)
    assert cause in refusal(data, pipeline=AS_IS)
    report = load(data, pipeline=AS_IS, on_bad_sample="skip")
    assert_clean(report, {name: SCENES[name] for name in "ab"})
    assert report["skipped"] == 1 and "1 bad sample(s)" in faults(report)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("train: train/images\nnc: 3\nnames: [a, b]", "`nc` is 3, but there are 2 names"),
        ("train: gone/images\nnames: [a, b]", "gone/images was not found"),
        ("train: train/images\n", "no `names`"),
        ("train: train/images\nnames: [a, b\nnc: 2", "data.yaml, line 3"),
        ("a: &a [b, b]\ntrain: train/images\nnames: [*a, *a]", "must be a plain list"),
    ],
)
def test_settings_that_cannot_be_used(tmp_path, settings, cause):
    assert cause in refusal(write(yolo_roboflow(tmp_path) / "data.yaml", settings), pipeline=AS_IS)


def test_the_size_of_a_turned_image_is_its_upright_one(tmp_path):
    data = yolo_label_studio(tmp_path)
    exif = Image.Exif()
    exif[0x0112] = 6
    (data / "images/a.png").unlink()
    Image.new("L", (HEIGHT, WIDTH)).save(data / "images/a.jpg", exif=exif)
    assert_clean(load(data, pipeline=AS_IS))


RINGS = [[6.2, 4.0, 40.5, 9.0, 33.0, 36.5, 20.0, 18.0, 5.0, 30.0], [50, 20, 63, 22, 55, 39]]


def filled(rings):
    return rle.decode(rle.merge(rle.frPyObjects(rings, HEIGHT, WIDTH)))


def with_masks(folder, masks, copies=1):
    """Each image is white where its one object is."""
    images, annotations = [], []
    for number, (segmentation, pixels) in enumerate(masks * copies):
        write(folder / f"{number}.png", Image.fromarray(255 * pixels))
        images.append(dict(id=number, file_name=f"{number}.png", height=HEIGHT, width=WIDTH))
        annotations.append(dict(image_id=number, category_id=3, segmentation=segmentation))
    return write(folder / "truth.json", json.dumps(coco(images=images, annotations=annotations)))


@pytest.mark.parametrize("stride", [1, 4])
def test_masks_of_every_form_match_pycocotools(tmp_path, stride):
    noise = np.asfortranarray(np.random.default_rng(0).random((HEIGHT, WIDTH)) < 0.7, np.uint8)
    text = rle.encode(noise)["counts"].decode()
    runs = [50, 130, HEIGHT * WIDTH - 180]
    plain = np.repeat(np.uint8([0, 1, 0]), runs).reshape(WIDTH, HEIGHT).T.copy()
    masks = [(RINGS, filled(RINGS))]
    masks += [(dict(size=[HEIGHT, WIDTH], counts=counts), pixels) for counts, pixels in [(text, noise), (runs, plain)]]
    report = load(with_masks(tmp_path, masks), pipeline=AS_IS, mask_stride=stride)
    assert report["description"]["objects"]["has_masks"]
    for ours, box, (_, pixels) in zip(report["target/masks"], report["target/boxes"], masks, strict=True):
        cells = pixels.reshape(HEIGHT // stride, stride, WIDTH // stride, stride).mean((1, 3))
        np.testing.assert_array_equal(ours[0], np.floor(255 * cells + 0.5))
        x, y, width, height = rle.toBbox(rle.encode(np.asfortranarray(pixels)))
        np.testing.assert_array_equal(box[0], [x, y, x + width, y + height])


def test_yolo_polygons_match_pycocotools(tmp_path):
    data = yolo_label_studio(tmp_path)
    write(data / "labels/a.txt", "1 " + " ".join(map(str, np.divide(RINGS[0], [WIDTH, HEIGHT] * 5))))
    report = load(data, pipeline=AS_IS, mask_stride=1)
    np.testing.assert_array_equal(report["target/masks"][0, 0], 255 * filled(RINGS[:1]))
    np.testing.assert_allclose(report["target/boxes"][0, 0], [5, 4, 40.5, 36.5], atol=1e-4)
    assert report["target/masks"][2, 0].sum() == 255 * 8 * 30, "an object with no polygon fills its box"


@pytest.mark.parametrize("resize", ["letterbox", "stretch", "crop"])
@pytest.mark.parametrize("augment", [{}, dict(zoom=0.7, translate=0.3, flip=True), dict(min_crop_area=0.3, shift=3)])
def test_boxes_and_masks_follow_the_image(tmp_path, resize, augment):
    data = with_masks(tmp_path, [(RINGS[:1], filled(RINGS[:1]))], copies=24)
    settings = dict(pipeline=pipeline(44, 36, resize=resize, augment=augment), mask_stride=1)
    report = load(data, **settings)
    assert report["target/counts"].sum() >= 16
    for image, mask, box, count in zip(
        *(report[name] for name in ["image", "target/masks", "target/boxes", "target/counts"]), strict=True
    ):
        if count:
            gray, mask = image[..., 0], mask[0].astype(np.float32)
            assert (gray[mask > 240] > 150).all() and (gray[mask == 0] < 120).all()
            rows, columns = np.nonzero(mask)
            np.testing.assert_allclose(box[0], [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], atol=1.5)
    assert len(np.unique(report["target/boxes"], axis=0)) > 12 or not augment
    uncached = load(data, **settings, cache_size=0, threads=0, batch_size=5)
    for name in ["image", "target/boxes", "target/masks", "target/placements"]:
        np.testing.assert_array_equal(report[name], uncached[name])
