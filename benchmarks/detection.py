"""Box and mask AP with default options, for each way of getting a detector. Linux only.

    cargo build --release
    python benchmarks/detection.py --bccd BCCD --scenes SCENES --coco COCO.json [CASE ...]

bccd     A pretrained ResNet-18 at size 320, trained on BCCD's trainval.txt and scored on its test.txt.
scenes   The same at size 160, on a folder with train.json and val.json that hold masks.
coco     The same at size 320, trained and scored on one small COCO file. It checks the pipeline, not accuracy.
yolo     YOLO11n with random weights, trained and scored on 8 images of BCCD. Needs `pip install ultralytics`.
rt-detr  A small RT-DETR with random weights, on the same 8 images.
detr     The pretrained DETR, on the same 8 images.
detr-10m The pretrained DETR after ten minutes on trainval.txt, scored on test.txt.

BCCD is github.com/Shenggan/BCCD_Dataset, in VOC's layout. Each figure is that of the last weights. The seconds are
those of the whole command. The last column is how far the logged APs are from those that onnxruntime and pycocotools
give for the saved model.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import xml.etree.ElementTree as ET
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from common import BINARY, launch, print_head, print_row
from torch import nn

ORACLE = Path(__file__).parents[1] / "tests/support/detection_oracle.py"
SHOWN = ["bbox/AP", "bbox/AP50", "segm/AP", "segm/AP50"]


class LogitsAndBoxes(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        answer = self.model(pixel_values=pixels)
        return answer.logits, answer.pred_boxes


def exported(model: nn.Module, side: int, path: Path) -> None:
    """As users export: in eval mode, for one image, with the exporter's defaults."""
    torch.onnx.export(model.eval(), (torch.rand(1, 3, side, side),), path, verbose=False)


def resnet18(path: Path) -> None:
    import timm

    exported(timm.create_model("resnet18.a1_in1k", pretrained=True), 224, path)


def detr(path: Path) -> None:
    from transformers import DetrForObjectDetection

    exported(LogitsAndBoxes(DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")), 320, path)


def rt_detr(path: Path) -> None:
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    widths = [64, 128, 256, 512]
    stages: dict[str, Any] = {"depths": [1] * 4, "hidden_sizes": widths, "out_indices": [2, 3, 4]}
    config = RTDetrConfig(
        backbone_config=RTDetrResNetConfig(layer_type="basic", **stages),
        encoder_in_channels=widths[1:],
        hidden_expansion=0.5,
        decoder_layers=2,
        num_queries=50,
    )
    exported(LogitsAndBoxes(RTDetrForObjectDetection(config)), 128, path)


def yolo11n(path: Path) -> None:
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0")
    from ultralytics.models.yolo.model import YOLO

    shutil.move(YOLO("yolo11n.yaml").export(format="onnx", imgsz=320, simplify=False), path)


def as_coco(bccd: Path, split: str, path: Path, count: int | None = None) -> Path:
    """Writes the first images of a VOC list as a COCO file, which pycocotools can read."""
    labels = ["Platelets", "RBC", "WBC"]
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for number, name in enumerate((bccd / f"ImageSets/Main/{split}.txt").read_text().split()[:count]):
        root = ET.parse(bccd / f"Annotations/{name}.xml")
        size = {side: int(root.findtext(f"size/{side}", "")) for side in ("width", "height")}
        images.append({"id": number, "file_name": str(bccd / f"JPEGImages/{name}.jpg"), **size})
        for one in root.findall("object"):
            left, top, right, bottom = (
                float(one.findtext(f"bndbox/{k}", "")) for k in ("xmin", "ymin", "xmax", "ymax")
            )
            box, category = [left, top, right - left, bottom - top], labels.index(one.findtext("name", ""))
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": category}
            annotations.append(
                {**ids, "bbox": box, "area": box[2] * box[3], "iscrowd": int(one.findtext("difficult", ""))}
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(labels)]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


@dataclass
class Case:
    make_model: Callable[[Path], None]
    train: Path
    val: Path
    # The validation set as a COCO file.
    truth: Path
    options: str = ""


def cases(args: argparse.Namespace) -> dict[str, Case]:
    """Those for which there is data."""
    found = {}
    if args.bccd:
        lists = args.bccd / "ImageSets/Main"
        held_out = lists / "trainval.txt", lists / "test.txt", as_coco(args.bccd, "test", Path("test.json"))
        eight = as_coco(args.bccd, "train", Path("eight.json"), 8)
        found["bccd"] = Case(resnet18, *held_out, "--image-size 320")
        found["yolo"] = Case(yolo11n, eight, eight, eight, "--augment none --steps 200 --image-size 192")
        found["rt-detr"] = Case(rt_detr, eight, eight, eight, "--augment none --steps 600")
        found["detr"] = Case(detr, eight, eight, eight, "--augment none --steps 120")
        found["detr-10m"] = Case(detr, *held_out, "--epochs 42 --time-limit 10m --eval-every 0")
    if args.scenes:
        val = args.scenes / "val.json"
        found["scenes"] = Case(resnet18, args.scenes / "train.json", val, val, "--image-size 160")
    if args.coco:
        found["coco"] = Case(resnet18, args.coco, args.coco, args.coco, "--image-size 320")
    return found


def measure(name: str, case: Case, cores: int) -> None:
    model, run = Path(f"{case.make_model.__name__}.onnx"), Path(name)
    if not model.exists():
        torch.manual_seed(0)
        case.make_model(model)
    training = launch(cores, BINARY, "train", model, case.train, "--val", case.val, "--out", run, *case.options.split())
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    last = [row for row in rows if row["kind"] == "eval"][-1]
    outside = json.loads(subprocess.check_output([sys.executable, ORACLE, run / "last.onnx", case.truth]))
    gap = max(abs(last["metrics"][metric] - outside[metric]) for metric in SHOWN if metric in outside)
    figures = [f"{last['metrics'][metric]:.3f}" if metric in outside else "" for metric in SHOWN]
    print_row(name, last["step"], f"{training.seconds:.0f}", *figures, f"{gap:.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="CASE", help="by default, all for which data is given")
    for option in ("--bccd", "--scenes", "--coco"):
        parser.add_argument(option, type=lambda text: Path(text).absolute())
    parser.add_argument("--cores", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        known = cases(args)
        if missing := [name for name in args.names if name not in known]:
            parser.error(f"there is no data for {', '.join(missing)}")
        print_head("Case", "Steps", "Seconds", "Box AP", "Box AP50", "Mask AP", "Mask AP50", "Outside onnxfit")
        for name in args.names or known:
            measure(name, known[name], args.cores)


if __name__ == "__main__":
    main()
