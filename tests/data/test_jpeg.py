"""Our JPEG decoder against Pillow's libjpeg-turbo, and the loader's use of its regions and scales."""

import io
import itertools
import math
import struct
import subprocess

import numpy as np
import pytest
from conftest import BINARY
from data_support import load, pipeline, saved
from PIL import Image, ImageFile, ImageOps, features

pytestmark = pytest.mark.skipif(not features.check_feature("libjpeg_turbo"), reason="Pillow has another libjpeg")

SIZES = [(1, 1), (2, 3), (9, 4), (8, 5), (16, 16), (17, 33), (47, 18), (40, 64), (70, 97)]


def photo(height, width, seed=0):
    """Smooth colours, with a flat part and a noisy one."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (4, 5, 3), dtype=np.uint8))
    pixels = np.array(coarse.resize((width, height), Image.BICUBIC))
    pixels[: height // 3, : width // 2] = (250, 9, 80)
    pixels[height // 2 :, width // 2 :] += rng.integers(0, 60, pixels[height // 2 :, width // 2 :].shape, np.uint8)
    return Image.fromarray(pixels)


def jpeg(image, **options):
    return saved(lambda file: image.save(file, "JPEG", **options))


def pillow(file, reduction):
    """What `draft` sets, which by itself would not reduce a side below one pixel."""
    image = Image.open(io.BytesIO(file))
    size = tuple(math.ceil(side / reduction) for side in image.size)
    image._size, image.decoderconfig = size, (reduction, 0)
    image.tile = [ImageFile._Tile("jpeg", (0, 0, *size), *image.tile[0][2:])]
    return np.atleast_3d(np.asarray(image))


def decode(folder, jobs):
    """The pixels of each `(file, reduction, top, bottom, left, right)`, or `None`. One decoder does them all."""
    names = {file: folder / f"{index}.jpg" for index, file in enumerate(dict.fromkeys(job[0] for job in jobs))}
    for file, path in names.items():
        path.write_bytes(file)
    lines = "".join(f"{' '.join(map(str, region))} {names[file]}\n" for file, *region in jobs).encode()
    done = subprocess.run([BINARY.parent / "examples/regions"], input=lines, capture_output=True, timeout=60)
    assert done.returncode == 0, done.stderr
    answers = io.BytesIO(done.stdout)
    for file, _, top, bottom, left, right in jobs:
        if answers.read(1) == b"\0":
            yield None
        else:
            shape = (bottom - top, right - left, file[file.index(b"\xff\xc0") + 9])
            yield np.frombuffer(answers.read(math.prod(shape)), np.uint8).reshape(shape)


def check(folder, files):
    """Each file is Pillow's to the bit at each scale, whole and in random regions."""
    rng, jobs, expected = np.random.default_rng(0), [], []
    for file, reduction in itertools.product(files, [1, 2, 4, 8]):
        whole = pillow(file, reduction)
        regions = [
            [end for side in whole.shape[:2] for end in sorted(rng.choice(side + 1, 2, False))] for _ in range(5)
        ]
        for top, bottom, left, right in [(0, len(whole), 0, whole.shape[1]), *regions]:
            jobs.append((file, reduction, top, bottom, left, right))
            expected.append(whole[top:bottom, left:right])
    for (file, *region), ours, theirs in zip(jobs, decode(folder, jobs), expected, strict=True):
        assert np.array_equal(ours, theirs), (files.index(file), region)


def test_the_oracle_is_pillows_draft():
    image = Image.open(io.BytesIO(file := jpeg(photo(70, 97))))
    image.draft(None, (24, 17))
    assert np.array_equal(image, pillow(file, 4))


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0", "gray"])
def test_what_pillow_writes(tmp_path, subsampling):
    mode, common = ("L", {}) if subsampling == "gray" else ("RGB", {"subsampling": subsampling})
    options = [dict(quality=5), dict(quality=100), dict(quality=92, optimize=True)]
    options += [dict(restart_marker_blocks=1), dict(restart_marker_blocks=5), dict(restart_marker_rows=1)]
    check(tmp_path, [jpeg(photo(*size).convert(mode), **common, **own) for size in SIZES for own in options])


def written(factors, height, width, rng):
    """A file of random coefficients with random codes, some of them long, for the factors that Pillow cannot write."""

    def segment(marker, body):
        return struct.pack(">2BH", 0xFF, marker, len(body) + 2) + bytes(body)

    def table(slot, symbols, counts):
        symbols, code, codes = [int(symbol) for symbol in rng.permutation(symbols)], 0, []
        for length, count in enumerate(counts, 1):
            codes += [f"{code + index:0{length}b}" for index in range(count)]
            code = 2 * (code + count)
        return segment(0xC4, [slot, *counts, *symbols]), dict(zip(symbols, codes, strict=True))

    def coded(codes, run, value):
        size = abs(value).bit_length()
        return codes[run * 16 + size] + f"{(value - (value < 0)) % 2**size + 2**size:b}"[1:]

    dc_segment, dc = table(0, range(12), [0, 1, 2, 2, 1, 1, 1, 1, 1, 0, 1, 0, 0, 0, 0, 1])
    symbols = [0, 0xF0, *(run * 16 + size for run in range(16) for size in range(1, 4))]
    ac_segment, ac = table(16, symbols, [0, 0, 2, 4, 6, 8, 8, 6, 4, 2, 2, 2, 2, 1, 1, 2])
    most = np.max(factors, 0) if len(factors) > 1 else (1, 1)
    blocks = sum(across * down for across, down in factors) if len(factors) > 1 else 1
    bits = ""
    for _ in range(math.ceil(width / 8 / most[0]) * math.ceil(height / 8 / most[1]) * blocks):
        bits, last = bits + coded(dc, 0, int(rng.integers(-9, 10))), 0
        for position in 1 + np.flatnonzero(rng.random(63) < rng.choice([0, 0.05, 0.6])):
            zeros, last = divmod(position - last - 1, 16), position
            bits += ac[0xF0] * zeros[0] + coded(ac, zeros[1], int(rng.choice([-7, -2, -1, 1, 3, 4])))
        bits += ac[0] * int(last < 63)
    bits += "1" * (-len(bits) % 8)
    frame = [byte for id, (across, down) in enumerate(factors, 1) for byte in (id, across * 16 + down, 0)]
    header = segment(0xDB, [0, *rng.integers(1, 12, 64)]) + dc_segment + ac_segment
    header += segment(0xC0, [*struct.pack(">B2HB", 8, height, width, len(factors)), *frame])
    header += segment(0xDA, [len(factors), *(byte for id in frame[::3] for byte in (id, 0)), 0, 63, 0])
    return b"\xff\xd8" + header + int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0") + b"\xff\xd9"


def test_every_other_subsampling_with_random_codes(tmp_path):
    rng = np.random.default_rng(0)
    all = [[luma, (1, 1), (1, 1)] for luma in [(1, 2), (4, 1), (1, 4), (4, 2), (2, 4), (3, 1), (1, 3), (3, 2), (2, 2)]]
    all += [[(2, 2), (2, 1), (1, 2)], [(2, 2), (1, 2), (1, 2)], [(1, 1), (2, 2), (1, 1)], [(2, 1)] * 3, [(2, 2)]]
    check(tmp_path, [written(factors, *size, rng) for factors in all for size in [(3, 4), (33, 31), (45, 70)]])


def test_padding_before_markers_and_bytes_after_the_end(tmp_path):
    file = jpeg(photo(40, 64), restart_marker_rows=1)
    check(tmp_path, [file + b"trailer\xff\xd8", file[:-2].replace(b"\xff\xd0", b"\xff\xff\xff\xd0") + b"\xff\xff\xd9"])


def test_other_kinds_and_evident_damage_are_declined(tmp_path):
    image = photo(40, 64)
    plain, restarting = jpeg(image), jpeg(image, restart_marker_rows=1)
    files = [jpeg(image, progressive=True), jpeg(image, keep_rgb=True), jpeg(image.convert("CMYK"))]
    files += [jpeg(image, qtables=[[300] * 64]), restarting.replace(b"\xff\xd1", b"\xff\xd2")]
    files += [plain[:-2] + tail for tail in [b"", b"\x55" * 4 + b"\xff\xd9", b"\xff\xd0\xff\xd9"]]
    files += [plain[:end] + tail for end in range(0, len(plain) - 4, 7) for tail in [b"", b"\xff\xd9"]]
    assert all(pixels is None for pixels in decode(tmp_path, [(file, 1, 0, 40, 0, 64) for file in files]))


def test_random_damage_is_declined_or_decoded_as_by_pillow(tmp_path):
    rng, jobs = np.random.default_rng(0), []
    for options in [{}, dict(subsampling=0, optimize=True), dict(restart_marker_blocks=2)]:
        for _ in range(400):
            file = np.frombuffer(jpeg(photo(40, 64), **options), np.uint8).copy()
            file[rng.integers(170, len(file))] ^= 1 << rng.integers(8)
            jobs.append((file.tobytes(), 1, 0, 40, 0, 64))
    taken = [(job[0], pixels) for job, pixels in zip(jobs, decode(tmp_path, jobs), strict=True) if pixels is not None]
    assert 200 < len(taken) < 1000
    # A few have coefficients that overflow 16 bits, for which no result is the right one.
    assert np.mean([np.array_equal(pixels, pillow(file, 1)) for file, pixels in taken]) > 0.99


def twins(folder, make):
    """Photographs in every orientation, gray and in colour, and the same as Pillow shows them, in PNG files."""
    exif = Image.Exif()
    for index, (exif[0x0112], mode) in enumerate(itertools.product(range(1, 9), ["RGB", "L"])):
        file = jpeg(make(index).convert(mode), exif=exif, quality=95)
        shown = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        for form, contents in [("jpg", file), ("png", saved(lambda to, shown=shown: shown.save(to, "PNG")))]:
            for part, name, data in [("images", form, contents), ("labels", "txt", b"0 0.5 0.4 0.6 0.3")]:
                (folder / form / part).mkdir(parents=True, exist_ok=True)
                (folder / form / part / f"{index:02}.{name}").write_bytes(data)
            (folder / form / "data.yaml").write_text("train: images\nnames: [cat]")
    return folder / "jpg/data.yaml", folder / "png/data.yaml"


CROPS = [dict(min_crop_area=0.3), dict(zoom=0.5, translate=0.2), dict(flip=True)]


@pytest.mark.parametrize("filter", ["bilinear", "bicubic"])
def test_scoring_and_small_crops_see_pillows_pixels(tmp_path, filter):
    photos, shown = twins(tmp_path, lambda index: photo(75, 131, index))
    scoring = [pipeline(8, 8, resize="crop", crop_fraction=0.6), pipeline(8, 12), pipeline(200, 90, resize="letterbox")]
    for settings in scoring + [pipeline(40, 40, resize="crop", augment=augment) for augment in CROPS]:
        settings["filter"] = filter
        theirs = load(shown, pipeline=settings)["image"]
        for cache_size in [0, 1 << 26]:
            assert np.array_equal(load(photos, pipeline=settings, cache_size=cache_size)["image"], theirs), settings


@pytest.mark.parametrize("side", [48, 24, 12])
def test_reduced_photographs_lie_where_whole_ones_do(tmp_path, side):
    # A shift by a tenth of the result's pixel would change these waves by 3 levels on average.
    waves = 128 + 60 * np.sin(np.mgrid[:209, :273] * side / 200)
    image = Image.fromarray(np.uint8([waves[0], waves[1], waves.mean(0)]).transpose(1, 2, 0))
    photos, shown = twins(tmp_path, lambda _: image)
    for augment in CROPS:
        settings = pipeline(side, side, resize="letterbox", augment=augment | dict(crop_follows_resize=True))
        ours, theirs = load(photos, pipeline=settings, cache_size=0), load(shown, pipeline=settings)
        errors = np.abs(ours["image"] - theirs["image"]).mean((1, 2, 3))
        assert errors.min() > 0 and errors.max() < 2.5, errors
        assert all(np.array_equal(ours[name], theirs[name]) for name in ["target/boxes", "target/placements"])
        assert np.array_equal(load(photos, pipeline=settings, threads=3, batch_size=5)["image"], ours["image"])


def test_damage_costs_the_same_samples_as_before_and_the_cache_changes_no_bit(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(300):
        file = bytearray(jpeg(photo(90, 70), restart_marker_rows=index % 2))
        at = rng.integers(20, len(file))
        file[at : at + rng.choice([1, 1, 30, 9999])] = rng.bytes(rng.choice([0, 1, 1, 8]))
        (tmp_path / f"{index:03}.jpg").write_bytes(file)

    def read(augment, **settings):
        return load(tmp_path, pipeline=pipeline(12, 12, augment=augment), on_bad_sample="skip", **settings)

    for cache_size in [0, 1 << 26]:
        ours, before = read({}, cache_size=cache_size), read({}, cache_size=cache_size, edition=2)
        assert ours["origins"] == before["origins"] and 50 < ours["skipped"] < 250
    cached, fresh = read(dict(min_crop_area=0.1)), read(dict(min_crop_area=0.1), cache_size=0)
    assert np.array_equal(cached["image"], fresh["image"][np.isin(fresh["origins"], cached["origins"])])


@pytest.mark.parametrize("edition", [1, 2])
def test_earlier_editions_keep_the_general_decoder(tmp_path, edition):
    def read(file, **settings):
        (tmp_path / "a.jpg").write_bytes(file)
        return load(tmp_path / "a.jpg", pipeline=pipeline(16, 16, augment=CROPS[0]), **settings)["image"]

    # Our own decoder, which would reduce this image, takes no padding in a header.
    plain = jpeg(photo(90, 70))
    general = read(plain.replace(b"\xff\xdb", b"\xff\xff\xdb", 1))
    assert np.array_equal(read(plain, edition=edition), general) and not np.array_equal(read(plain), general)
