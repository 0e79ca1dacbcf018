"""Writes the first inputs of each fuzz target into `FOLDER/<target>/`. Usage: python seeds.py FOLDER"""

import gzip
import io
import json
import re
import struct
import sys
import tarfile
import zipfile
from collections.abc import Iterator, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, PngImagePlugin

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
    yield from (image("TIFF", mode) for mode in ("1", "P", "PA", "LA", "YCbCr", "I;16", "I", "F"))
    yield from (image("TIFF", "P", compression=way) for way in ("packbits", "tiff_lzw"))
    yield from (image(kind, "P") for kind in ("BMP", "GIF"))
    yield from (image("WEBP", "RGBA", lossless=True), image("PNG", "P", bits=2, transparency=0, compress_level=0))
    yield from (
        tiff(bits, samples, planar) for bits, samples, planar in [(4, 1, 1), (12, 3, 1), (16, 2, 2), (32, 4, 2)]
    )
    for keyword, text in [
        ("XML:com.adobe.xmp", '<a tiff:Orientation="6"/>'),
        ("Raw profile type exif", "\nexif\n32\n" + turned.tobytes().hex()),
    ]:
        for is_packed in False, True:
            notes = PngImagePlugin.PngInfo()
            notes.add_itxt(keyword, text, zip=is_packed)
            yield image("PNG", "1", pnginfo=notes)


def tiff(bits: int, samples: int, planar: int) -> bytes:
    """Two rows of two pixels in the layouts that Pillow does not write. All strips hold the same bytes."""
    strips = samples if planar == 2 else 1
    colours = 1 if samples < 3 else 3
    tags = {256: [2], 257: [2], 258: [bits] * samples, 259: [1], 262: [1 if colours == 1 else 2], 273: [8] * strips}
    tags |= {274: [6], 277: [samples], 278: [2], 279: [64] * strips, 284: [planar], 339: [1] * samples}
    tags |= {338: [1]} if samples > colours else {}
    body, entries = bytes(range(64)), b""
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"<{len(values)}H", *values).ljust(4, b"\0")
        if len(packed) > 4:
            packed, body = struct.pack("<I", 8 + len(body)), body + packed
        entries += struct.pack("<HHI", tag, 3, len(values)) + packed
    return b"II*\0" + struct.pack("<I", 8 + len(body)) + body + struct.pack("<H", len(tags)) + entries + bytes(4)


Files = Mapping[str, str | bytes]


def lines(*rows: Any) -> str:
    return "\n".join(json.dumps(row, ensure_ascii=False) for row in rows)


def workbook() -> Files:
    """The members of one, with only what a reader needs."""
    rows = [
        ['t="s"><v>0</v>', 't="inlineStr"><is><t>day</t></is>', 't="str"><v>label</v>'],
        ["><v>1.5</v>", 's="1"><v>45000.25</v>', 't="b"><v>1</v>'],
        ['t="e"><v>#N/A</v>', 't="d"><v>2024-01-31</v>', 't="s"><v>1</v>'],
    ]
    cells = "".join(
        f'<row r="{number}">'
        + "".join(f'<c r="{x}{number}" {cell}</c>' for x, cell in zip("BCE", row, strict=True))
        + "</row>"
        for number, row in zip([2, 3, 5], rows, strict=True)
    )
    link = '<Relationships><Relationship Id="a" Type="a/{}" Target="{}"/></Relationships>'
    return {
        "a.xlsx/_rels/.rels": link.format("relationships/officeDocument", "xl/workbook.xml"),
        "a.xlsx/xl/workbook.xml": '<workbook><sheets><sheet name="a" r:id="a"/></sheets></workbook>',
        "a.xlsx/xl/_rels/workbook.xml.rels": link.format("worksheet", "worksheets/a.xml"),
        "a.xlsx/xl/sharedStrings.xml": "<sst><si><t>size</t></si><si><t>a, b</t></si></sst>",
        "a.xlsx/xl/styles.xml": '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>',
        "a.xlsx/xl/worksheets/a.xml": f"<worksheet><sheetData>{cells}</sheetData></worksheet>",
    }


def table_folders() -> Iterator[tuple[str, Files]]:
    dates = ["2024-01-31T10:00:00+09:00", "13.02.2024 1:30 PM", '"March 1, 2024"', "01/13/2024", "1-Mar-2024 0:0Z"]
    dated = "id,day,kind,size,label\n" + "".join(f"{at},{day},k{at % 2},1.5,{at % 2}\n" for at, day in enumerate(dates))
    yield from ((options, {"a.csv": dated}) for options in ("row", "time=day group=kind", "predict row", "first"))
    yield "decimal=, delimiter=;", {"a.txt": "a;b;y\nkg;m;-\n1.234,5;2;0\n1 000;3;1\na;b;y\n4;5;NA\nTotal;5;1\n"}
    yield "encoding=latin-1 no-header", {"a.csv": b"1,caf\xe9\n2,th\xe9\n"}
    yield "labels=a,b", {"a.csv": "x,tags\n1,a|b\n2,b\n3,\"['a', 'c']\"\n4,\n"}
    yield (
        "numbers",
        {"train.json": '[{"x": [1, 2], "labels": [0]}, {"x": [3, 4], "labels": [1, 2]}]', "test.json": "[{}]"},
    )
    yield "", {"a.zip/set/train.csv": "x,y\n1,-1\n2,a\n3,b\n", "a.zip/set/test.csv": "x,y\n1,-1\n"}
    yield "", {"x_train.npy": npy(np.ones((2, 3), "f4")), "y_train.npy": npy(np.eye(2, 3, dtype="u1"))}
    yield from ((options, workbook()) for options in ("row", "predict row"))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("a.csv"), "x,y\n1,a\n", zipfile.ZIP_DEFLATED)
    yield "", {"a.zip": file.getvalue()}


def text_folders() -> Iterator[tuple[str, Files]]:
    text = "Zoë's in the U.S., 在 Oslo"
    tagged = "-DOCSTART- -X- O\n\nZoë NN B-PER\nis VB O\n#in IN O\nOslo NN B-LOC\n\n# id = 2\nYes UH O\n"
    yield from (("", {name: tagged}) for name in ("train.conll", "a.txt"))
    yield "tags", {"a.conllu": "".join(f"{n}\ta\t_\tNOUN\t_\t_\t0\tb\t_\t_\n" for n in ("1-2", 1, 2))}
    spans = [[[0, 3, "PER"]], [{"start": 21, "end": 25, "label": "LOC", "text": "Oslo"}], []]
    yield "", {"a.jsonl": lines(*({"text": text, "entities": own} for own in spans))}
    yield "tags", {"a.csv": f"text,entities\n\"{text}\",\"[(0, 3, 'P\\xe9'), (21, 25, 'L')]\"\n"}
    yield "tags", {"a.csv": "tokens,ner_tags\n['a' 'b' 'c'],[0 0 -1]\n"}
    yield "", {"a.jsonl": lines({"tokens": ["a", "b", "c"], "tags": ["O", "O", "B-A"]})}
    chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    yield from (("generate", {"a.jsonl": lines({"messages": chat})}), ("decoder", {"a.csv": f'chat\n"{chat}"'}))
    yield "decoder", {"a.jsonl": lines({"instruction": text, "input": "", "output": "one two three"})}
    yield "generate", {"a.jsonl": lines({"question": text, "context": text, "answers": {"text": ["a", "b"]}})}
    yield "generate", {"a.csv": "question,answers\none two three,\"{'text': array(['a']), 'answer_start': [0]}\""}
    questions = [{"question": "who", "answers": [{"text": "Zoë"}]}, {"question": "why", "is_impossible": True}]
    yield "generate", {"a.json": lines({"data": [{"paragraphs": [{"context": text, "qas": questions}]}]})}
    yield "embed", {"a.jsonl": lines({"query": text, "pos": [text, "one two"], "neg": ["three four five"]})}
    yield "", {"a.tsv": f"sentence1\tsentence2\tscore\n{text}\tone two three\t0.5\nfour five six\t{text}\t1\n"}
    yield "generate folder", {"a.md": f"{text}\r\n\r\n" * 70}
    reviews: Files = {f"train/{kind}/{at}.txt": f"{text} {at}" for kind in ("pos", "neg") for at in range(2)}
    yield from (("classify", reviews), ("predict text=text", reviews))


def picture(levels: Any, kind: str = "PPM", mode: str = "L", **options: Any) -> bytes:
    """By default in a format whose bytes are its pixels. Readers go by a file's contents, and not by its name."""
    made = Image.fromarray(np.asarray(levels, "u1")).convert(mode)
    if mode == "P":
        made.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
    made.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def image_folders() -> Iterator[tuple[str, Files]]:
    noise, classes = np.random.default_rng(0).integers(0, 256, (8, 8)), np.kron([[0, 1], [2, 0]], np.ones((4, 4)))
    photo, mask = picture(noise), picture(classes)
    listed: Files = {"a/1.png": photo, "b/2.png": mask}
    yield "", {f"{part}/{name}": file for part in ("train", "val") for name, file in listed.items()}
    yield "group=who", {**listed, "metadata.csv": "file_name,who,label\na/1.png,1,cat\nb/2.png,2,dog\n"}

    ring = [[0, 0], [7, 1], [4, 6]]
    kinds = {"polygon": ring, "rectangle": ring[:2], "circle": ring[:2], "rotation": [*ring, [1, 5]], "point": ring[:1]}
    shapes = [{"label": "a", "points": own, "shape_type": kind, "group_id": 1} for kind, own in kinds.items()]
    drawn = """<box label="a" xtl="1" ytl="2" xbr="5" ybr="6" rotation="30"/>
        <polygon label="b" points="0,0;7,1;4,6"/><ellipse label="a" cx="4" cy="4" rx="2" ry="1"/>
        <mask label="b" rle="1,4,1" left="1" top="2" width="3" height="2"/>"""
    box = {"x": 10, "y": 20, "width": 30, "height": 40, "rotation": 5, "rectanglelabels": ["a"]}
    values = [box, {"points": ring, "polygonlabels": ["b"]}, {"x": 50, "y": 50, "radiusX": 9, "radiusY": 9}]
    regions = [{"id": str(at), "from_name": "c", "original_width": 8, "value": own} for at, own in enumerate(values)]
    pose = {"id": 1, "name": "a", "keypoints": ["left_eye", "RightEye"], "sigmas": [0.1, 0.2]}
    points = {"image_id": 1, "category_id": 1, "bbox": [0, 0, 4, 4], "keypoints": [1, 2, 2, 0, 0, 0]}
    coco = {"images": [{"id": 1, "file_name": "1.png"}], "categories": [pose], "annotations": [points]}
    settings = (
        "train: images\nnames: [a]\nkpt_shape: [2, 3]\nflip_idx: [1, 0]\nkpt_names: {0: [l, r]}\nkpt_oks_sigmas: [1, 1]"
    )
    annotated: list[Files] = [
        {"1.json": json.dumps({"imagePath": "images/1.png", "imageHeight": 8, "imageWidth": 8, "shapes": shapes})},
        {"a.xml": f'<annotations><image name="1.png" width="8" height="8">{drawn}</image></annotations>'},
        {"a.json": json.dumps([{"data": {"image": "a?d=0123abcd-1.png"}, "annotations": [{"result": regions}]}])},
        {"a.json": json.dumps([{"image": "1.png", "annotation_id": 1, "label": [box]}])},
        {"a.csv": "file,width,height,class,x1,y1,x2,y2,split\n1.png,8,8,a,1,2,5,6,train\n1.png,8,8,,,,,,\n"},
        {"a.csv": "image_id,cx,cy,w,h\n1,0.5,0.5,0.2,0.2\n"},
        {"a.csv": "1.png,1,2,5,6,a\n"},
        {"train.json": json.dumps(coco)},
        {"data.yaml": settings, "labels/1.txt": "0 0.5 0.5 0.4 0.4 0.4 0.4 2 0.6 0.6 1"},
    ]
    for files in annotated:
        yield "keypoints", {**files, "images/1.png": photo}
    yield "", {f"a.zip/set/{name}": file for name, file in {**annotated[-1], "images/1.png": photo}.items()}

    pairs: Files = {"images/1.png": photo, "masks/1.png": mask}
    indexed = picture(classes, "PNG", "P", bits=2, compress_level=0)
    yield "", {**pairs, "classes.txt": "back\ncat\nvoid", "train.txt": "1"}
    yield "masks", {**pairs, "labels.csv": "id,name\n0,back\n1.0,cat\n2,dog"}
    yield "masks", {**pairs, "masks/1.png": indexed, "class_dict.csv": "name,r,g,b\na,0,0,0\nb,128,0,0\nc,0,128,0"}
    yield "masks", {**pairs, "masks/1.png": indexed, "labelmap.txt": "a #000000\nb:128,0,0::\n0 128 0 c"}
    yield "masks", {**pairs, "masks/1.png": picture(np.tile([0] * 6 + [60, 190] + [255] * 8, (16, 1)))}
    yield "masks", {**pairs, "masks/1.png": picture(np.kron(classes, np.ones((2, 2))) * 120, "JPEG", optimize=True)}
    yield "masks", {**pairs, "masks/1.png": picture(classes * 100, mode="RGB")}
    yield "", {"1.png": photo, "1_mask.png": mask, "1_mask_1.png": indexed, "2.png": photo, "2_mask.png": mask}
    yield from ((way, {"lr/1x2.png": picture(noise[::2, ::2]), "hr/1.png": photo}) for way in ("", "restore predict"))


def folders() -> Seeds:
    for options, files in [*table_folders(), *text_folders(), *image_folders()]:
        contents = (own.encode() if isinstance(own, str) else own for own in files.values())
        yield joined(options, *(f"{name}\n".encode() + own for name, own in zip(files, contents, strict=True)))


def settings() -> Seeds:
    yield from (b"hf://a/b@refs%2Fpr%2F1/onnx/model.onnx", b"at https://me:key@host:81/a?b=c#d.", b"s3://a:b@c/d?e=f")
    yield from (b'["cat", "dog"]', b"cat\r\ndog")
    pipeline = {"height": 8, "width": 6, "crop_fraction": 0.875, "filter": "bicubic", "channels": "bgr"}
    pipeline |= {"layout": "nhwc", "mean": [0.5], "std": [1, 2, 3]}
    sizes = [None, {"to": "shorter", "size": 9}, {"to": "exact", "size": [4, 9]}, {"to": "within", "size": [9, 9]}]
    changes = [{"min_crop_area": 0.5, "shift": 1}, {}, {"zoom": 0.2, "patches": True}, {"rotate": 9, "hue": 0.1}]
    for resize, scaled, augment in zip(["crop", "stretch", "letterbox", "crop"], sizes, changes, strict=True):
        yield json.dumps({**pipeline, "resize": resize, "scaled": scaled, "augment": augment}).encode()
    columns = [
        {"fill": 1.5, "indicator": True},
        {"fill": -1, "categories": ["a"]},
        {"fill": 0, "dates": "day-first", "cycles": [7]},
    ]
    yield from (json.dumps({"in_graph": way, "columns": columns}).encode() for way in ("expand", "fill"))
    for classes in [0, 1], [0, 300], [[1, 2, 3], [0, 0, 0, 0]]:
        yield json.dumps({"classes": classes, "void": [255], "is_soft": True, "palette": [[0, 0, 9]]}).encode()


def value(name: str) -> onnx.ValueInfoProto | onnx.TensorProto:
    """What a name in `operators.txt` stands for."""
    kind, *fields = name.split("_")
    numbers = [int(field.replace("m", "-")) for field in fields]
    dtype = {"f": onnx.TensorProto.FLOAT, "i": onnx.TensorProto.INT64, "b": onnx.TensorProto.BOOL}[kind[0].lower()]
    if kind[0].islower():
        return onnx.helper.make_tensor_value_info(name, dtype, numbers)
    return onnx.helper.make_tensor(name, dtype, [len(numbers)] if kind[1:] == "s" else [], numbers)


def models() -> Seeds:
    domains = '"": 23, "com.microsoft": 1, "ai.onnx.ml": 4, "ai.onnx.preview.training": 1, "local": 1'
    header = f"<ir_version: 10, opset_import: [{domains}]>"
    function = '<domain: "local", opset_import: ["": 23]> Soft<axis>(a) => (b) { b = Softmax<axis: int = @axis>(a) }'
    body = "k = Constant<value = float {2}>() c = local.Soft<axis = 0>(a) b = Mul(c, k)"
    function += f' <domain: "local", opset_import: [{domains}]> Twice(a) => (b) {{ {body} }}'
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
    for indices in [1, 3], [[0, 1], [1, 1]]:
        model = onnx.parser.parse_model(f"{header} g () => (float[] y) {{ y = Neg(w) }}")
        stored = onnx.numpy_helper.from_array(np.ones(2, "f4"), "w"), onnx.numpy_helper.from_array(np.array(indices))
        model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*stored, [2, 2]))
        yield model.SerializeToString()
    old = "a = Clip<min = 0.0>(x) c = Pad<pads = [1, 0]>(a) y = Slice<starts = [0], ends = [2]>(c)"
    old = f'<ir_version: 3, opset_import: ["": 8]> g (float[2] x) => (float[] y) {{ {old} }}'
    yield onnx.parser.parse_model(old).SerializeToString()


if __name__ == "__main__":
    for target in coco, arrays, tables, parquet, shards, labels, patterns, jpeg, images, models, folders, settings:
        folder = Path(sys.argv[1], target.__name__)
        folder.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(target()):
            (folder / f"seed-{index}").write_bytes(seed)
