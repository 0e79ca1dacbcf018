"""A YOLO trained by Ultralytics and by onnxfit, from the same weights, at the same size and for as many epochs.

    cargo build --release
    python benchmarks/yolo.py yolo11n.pt DATA FOLDER --size 192 --epochs 15 [--end-to-end]

The model is a checkpoint, or a definition such as yolo11n.yaml, which gets seeded random weights. DATA is BCCD
(github.com/Shenggan/BCCD_Dataset), or a folder with images and labels under train and test, as data/NEU-DET of
github.com/Marfbin/NEU-DET-with-yolov8. Both trainers update after every 8 images, score the last weights only, and run
on one thread; all else is their default. Ultralytics' `val` scores both results, as ONNX files. The seconds are CPU
seconds of each whole process. FOLDER keeps the runs, and a run that is there already is not made again.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

from common import BINARY, print_head, print_row

BCCD = ["Platelets", "RBC", "WBC"]
NEU = ["crazing", "inclusion", "patches", "pitted_surface", "rolled-in_scale", "scratches"]
TRAIN = """
import json, sys, torch, ultralytics.utils.torch_utils as tools
from ultralytics import YOLO
tools.NUM_THREADS = 1
torch.set_num_threads(1)
YOLO(sys.argv[1]).train(**json.loads(sys.argv[2]))
"""


def bccd_rows(path: Path) -> str:
    root, lines = ET.parse(path), []
    width, height = (float(root.findtext(f"size/{side}", "")) for side in ("width", "height"))
    for one in root.findall("object"):
        x1, y1, x2, y2 = (float(one.findtext(f"bndbox/{key}", "")) for key in ("xmin", "ymin", "xmax", "ymax"))
        if x2 > x1 and y2 > y1:
            box = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
            lines.append(" ".join(map(str, [BCCD.index(one.findtext("name", "")), *box])))
    return "\n".join(lines)


def as_yolo(source: Path, folder: Path) -> Path:
    """Links the images and writes the labels, so that Ultralytics' caches stay out of the source."""
    is_bccd = (source / "Annotations").exists()
    for part, listed in [("train", "trainval"), ("test", "test")]:
        for kind in ("images", "labels"):
            (folder / part / kind).mkdir(parents=True, exist_ok=True)
        if is_bccd:
            names = (source / f"ImageSets/Main/{listed}.txt").read_text().split()
            rows = {source / f"JPEGImages/{name}.jpg": bccd_rows(source / f"Annotations/{name}.xml") for name in names}
        else:
            images = sorted((source / part / "images").glob("*.jpg"))
            rows = {image: (source / part / f"labels/{image.stem}.txt").read_text() for image in images}
        for image, text in rows.items():
            if not (link := folder / part / "images" / image.name).exists():
                link.symlink_to(image.resolve())
                (folder / part / f"labels/{image.stem}.txt").write_text(text)
    settings = {"path": str(folder), "train": "train/images", "val": "test/images", "names": BCCD if is_bccd else NEU}
    (folder / "data.yaml").write_text(json.dumps(settings))
    return folder / "data.yaml"


def cpu_seconds(record: Path, *command: object) -> float:
    """Runs a command, unless its `record` shows that it has run."""
    if not record.exists():
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)
        record.write_text(str(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before))
    return float(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=640)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--end-to-end", action="store_true")
    arguments = parser.parse_args()
    folder, size, epochs = arguments.folder.resolve(), arguments.size, arguments.epochs
    data = as_yolo(arguments.data, folder / "data")

    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(folder), OMP_NUM_THREADS="1")
    import torch
    import ultralytics
    from ultralytics.models.yolo.model import YOLO

    ultralytics.settings["sync"] = False
    torch.manual_seed(0)
    YOLO(arguments.model).save(folder / "start.pt")
    form = {"format": "onnx", "imgsz": size, "simplify": False, "nms": False if arguments.end_to_end else None}
    start = YOLO(folder / "start.pt").export(**form)

    settings = {"data": str(data), "imgsz": size, "epochs": epochs, "batch": 8, "nbs": 8, "workers": 0, "val": False}
    settings |= {"project": str(folder), "name": "theirs", "exist_ok": True, "plots": False, "amp": False}
    their_seconds = cpu_seconds(
        folder / "theirs.txt", sys.executable, "-c", TRAIN, folder / "start.pt", json.dumps(settings)
    )
    options = f"--image-size {size}x{size} --epochs {epochs} --eval-every 0 --threads 1".split()
    our_seconds = cpu_seconds(folder / "ours.txt", BINARY, "train", start, data, "--out", folder / "ours", *options)

    saved = {
        "Ultralytics": YOLO(folder / "theirs/weights/last.pt").export(**form),
        "onnxfit": folder / "ours/last.onnx",
    }
    results = [YOLO(path).val(data=data, workers=0, plots=False, project=folder).box for path in saved.values()]
    print_head("Trainer", "CPU seconds", "AP", "AP50")
    for trainer, seconds, boxes in zip(saved, (their_seconds, our_seconds), results, strict=True):
        print_row(trainer, f"{seconds:.0f}", f"{boxes.map:.3f}", f"{boxes.map50:.3f}")


if __name__ == "__main__":
    main()
