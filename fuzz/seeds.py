"""Writes the first inputs of each fuzz target into `FOLDER/<target>/`. Usage: python seeds.py FOLDER"""

import gzip
import io
import json
import re
import struct
import sys
import tarfile
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

Seeds = Iterator[bytes]


def joined(*parts: str | bytes) -> bytes:
    return b"\n====\n".join(part.encode() if isinstance(part, str) else part for part in parts)


def npy(array: Any) -> bytes:
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def image(kind: str = "PNG", mode: str = "RGB", **options: Any) -> bytes:
    Image.radial_gradient("L").resize((18, 10)).convert(mode).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def annotations() -> Iterator[tuple[str, str]]:
    shapes: list[dict[str, Any]] = [
        {"bbox": [1, 2, 3.5, 4e0], "area": 14, "iscrowd": 1},
        {"segmentation": [[0, 0, 9.5, 1, 4, 11], [1, 1, 2, 2, 1, 5]]},
        {"segmentation": [[0, 0], [9, 1], [4, 11]], "bbox": ["1", "2", float("nan"), 4], "iscrowd": False},
        {"segmentation": {"size": [12, 16], "counts": [20, 100, 72]}},
        {"segmentation": {"size": [12, 16], "counts": "d0T3X2"}, "extra": [None, {"a": "é\n"}]},
        {"keypoints": [1, 2, 2] * 17, "num_keypoints": 17, "bbox": [0, 0, 4, 4]},
    ]
    for shape in shapes:
        entry = {"id": 3, "image_id": 1, "category_id": "c", **shape}
        listed = [{"id": 1, "height": 12, "width": 16, "file_name": "1.png"}, {"id": 2, "file_name": "a/2.png"}]
        truth = {"images": listed, "categories": [{"id": "c", "name": "cat"}], "annotations": [entry]}
        yield json.dumps(truth), json.dumps([{**entry, "score": 0.5}])


def coco() -> Seeds:
    for truth, results in annotations():
        yield joined(truth, results)
        yield joined(truth.encode("utf-16"), f'{{"annotations": {results}}}')


def arrays() -> Seeds:
    samples = np.arange(24).reshape(3, 4, 2)
    targets = [np.arange(3), np.array(["a", "é", "a"]), np.array([b"a"] * 3), np.eye(3), samples[..., 0]]
    for dtype, target in zip(["<f4", ">i2", "u1", "<f2", "?"], targets, strict=True):
        yield joined(npy(samples.astype(dtype)), npy(target))
        yield joined(npy(np.asfortranarray(samples, dtype)), npy(target))
    for save in np.savez, np.savez_compressed:
        save(file := io.BytesIO(), x=samples.astype("u1"), target=targets[0])
        yield file.getvalue()
    pixels, classes = struct.pack(">4I", 0x803, 2, 3, 3) + bytes(18), struct.pack(">2I2B", 0x801, 2, 0, 1)
    yield joined(pixels, classes)
    yield joined(gzip.compress(pixels), classes)


def tables() -> Seeds:
    texts = [
        "id,a,b,label\n0,1.5,-2e3,cat\n1,NA,true,dog\n\n2,\u22123,4,cat\n",
        "A title;;\r\n\r\na;b;y\r\n1,5;2;0,25\r\n1.234;3;7\r\n",
        'text\tclass\r"one\n""two"""\t1\rthree\t2.0\r',
        ",0,1,2\n0,1,2,3\n",
        "1|2|3\n4|5|6",
        "file,kind\n1.png,cat\na/../2.png,dog\n",
        '# x\tnote\ty\n1\t"a\t0\n2\tb "c"\t1\n3\td"\t0\n',
        '{"a": 1, "b": true, "label": "cat"}\n\n{"a": NaN, "b": null, "label": 2}\n',
        '{"ids": [[1, 2], [3, 4]], "labels": [0, 1]}\n{"ids": [[5, 6], [7, 8]], "labels": [-100, 3]}',
        '{"text": "one \\u00e9", "y": 0.5}\r\n{"text": "two", "y": {}}',
    ]
    yield from (text.encode() for text in texts)
    yield from (texts[0].encode("utf-16"), texts[1].encode("utf-8-sig"), gzip.compress(texts[0].encode()))


def parquet() -> Seeds:
    columns = [
        [1.5, None, 3.0],
        [True, False, True],
        ["one", "two", "one"],
        [Decimal("1.25"), Decimal("-2"), None],
        np.arange(3, dtype="f2"),
        np.arange(3, dtype="u4"),
        np.arange(3).astype("datetime64[ms]"),
        [[1, 2], [3, None], []],
        pa.array([[[1, 2], [3, 4]]] * 3, pa.list_(pa.list_(pa.float32()))),
        [{"bytes": image(mode="1"), "path": "a.png"}] * 3,
    ]
    ways: list[dict[str, Any]] = [
        {"use_dictionary": False, "compression": "none"},
        {"data_page_version": "2.0", "compression": "none", "row_group_size": 2},
        {"use_dictionary": False, "compression": "none", "column_encoding": {"label": "DELTA_BINARY_PACKED"}},
    ]
    for column, codec in zip(columns, ["snappy", "gzip", "lz4", "zstd"] * 3, strict=False):
        for way in [*ways, {"compression": codec}]:
            table, file = pa.table({"x": column, "label": [0, 1, 0]}), io.BytesIO()
            pq.write_table(table, file, store_schema=False, write_statistics=False, **way)
            yield file.getvalue()
    notes = {"info": {"features": {"label": {"names": ["a", "b"], "_type": "ClassLabel"}}}}
    file = io.BytesIO()
    pq.write_table(pa.table({"x": [1, 2**60], "label": [1, -1]}, metadata={"huggingface": json.dumps(notes)}), file)
    yield file.getvalue()


def shards() -> Seeds:
    samples = [
        {"a.png": image(), "a.cls": b"1"},
        {"a.txt": b"one", "a.json": b'{"label": [0, 1], "size": 2}', "b.txt": b"two"},
        {"a.x.npy": npy(np.ones((2, 2), ">f4", order="F")), "a.target.npy": npy(np.arange(2))},
        {"long/" * 30 + "a.txt": b"1.5", "long/" * 30 + "a.json": b"2"},
    ]
    for members in samples:
        for form in tarfile.GNU_FORMAT, tarfile.PAX_FORMAT:
            with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=form) as tar:
                for name, contents in members.items():
                    member = tarfile.TarInfo(name)
                    member.size = len(contents)
                    tar.addfile(member, io.BytesIO(contents))
                end = file.tell() + 512
            yield file.getvalue()[:end]
    yield gzip.compress(file.getvalue())


def labels() -> Seeds:
    box = "<bndbox><xmin>1</xmin><ymin>2,5</ymin><xmax>9</xmax><ymax><![CDATA[8]]></ymax></bndbox>"
    size = "<size><width>16</width><height>12</height></size>"
    cat = f"<object><name>a&amp;&#98;</name><difficult>0</difficult>{box}</object>"
    for listed in "", "1\n2 1\n1.png -1":
        yield joined(f'<?xml version="1.0"?><annotation><filename>1.png</filename>{size}{cat}</annotation>', listed)
    settings = [
        "train: images\nval: [images]\nnc: 2\nnames: [a, 'b']",
        "path: .\ntrain: train.txt\nnames:\n  0: &a a\n  2: b\nother: *a\nkpt_shape: [1, 3]",
    ]
    for text in settings:
        for lines in "0 0.5 0.5 0.2 1e-1\n# no\n1 0,1 0,1 2 2 0.9", "1 0 0 1 0.1 0.5 1 0.2 0.7":
            yield joined(text, lines, "images/1.png\n./2.png")
    yield from (truth.encode() for truth, _ in annotations())


def patterns() -> Seeds:
    yield from (b"*.csv", b"{00..01}.csv", b"{train,val}/**/[a-c]*", b"0?.{csv,tsv}", "val/é/[!b]*a*".encode())


def jpeg() -> Seeds:
    for subsampling in range(3):
        yield image("JPEG", subsampling=subsampling, optimize=True, quality=100)
        yield image("JPEG", subsampling=subsampling, optimize=True, restart_marker_blocks=1)
    yield image("JPEG", "L")


def images() -> Seeds:
    turned = Image.Exif()
    turned[0x112] = 6
    for mode in "L", "RGB", "CMYK":
        yield from (image("JPEG", mode, optimize=True), image("JPEG", mode, progressive=True, exif=turned))
    yield from (image("PNG", mode, exif=turned) for mode in ("1", "P", "LA", "RGBA", "I;16"))
    yield from (image(kind, exif=turned) for kind in ("WEBP", "TIFF", "BMP", "GIF", "PPM"))


def value(name: str) -> onnx.ValueInfoProto | onnx.TensorProto:
    """What a name in `operators.txt` stands for."""
    kind, *fields = name.split("_")
    numbers = [int(field.replace("m", "-")) for field in fields]
    dtype = {"f": onnx.TensorProto.FLOAT, "i": onnx.TensorProto.INT64, "b": onnx.TensorProto.BOOL}[kind[0].lower()]
    if kind[0].islower():
        return onnx.helper.make_tensor_value_info(name, dtype, numbers)
    return onnx.helper.make_tensor(name, dtype, [len(numbers)] if kind[1:] == "s" else [], numbers)


def models() -> Seeds:
    header = '<ir_version: 10, opset_import: ["": 23, "com.microsoft": 1, "ai.onnx.preview.training": 1, "local": 1]>'
    function = '<domain: "local", opset_import: ["": 23]> Soft<axis>(a) => (b) { b = Softmax<axis: int = @axis>(a) }'
    for line in Path(__file__).with_name("operators.txt").read_text().splitlines():
        if line and not line.startswith("#"):
            nodes = line if re.match(r"[\w, ]+ = ", line) else f"y = {line}"
            text = f"{header} g () => (float[] y) {{ {nodes} }} {function if 'local.' in line else ''}"
            model = onnx.parser.parse_model(text)
            for made in map(value, sorted(set(re.findall(r"\b(?:[fib]|[FIB]s?)(?:_m?\d+)+\b", line)))):
                if isinstance(made, onnx.TensorProto):
                    model.graph.initializer.append(made)
                else:
                    model.graph.input.append(made)
            yield model.SerializeToString()
    external = '<float[2, 2] w = ["location": "weights", "offset": "8", "length": "16"]>'
    yield onnx.parser.parse_model(f"{header} g () => (float[] y) {external} {{ y = Neg(w) }}").SerializeToString()


if __name__ == "__main__":
    for target in coco, arrays, tables, parquet, shards, labels, patterns, jpeg, images, models:
        folder = Path(sys.argv[1], target.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(target()):
            (folder / f"seed-{index}").write_bytes(seed)
