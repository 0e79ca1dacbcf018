"""Denoisers and upscalers: steps against PyTorch's, PSNR against torchmetrics', and files in onnxruntime."""

import json

import numpy as np
import pytest
import torch
from conftest import logged, manual, refused, weights
from PIL import Image, ImageFilter
from pixel_support import (
    PLAIN,
    UNet,
    built,
    evaluated,
    exported,
    inspected,
    last_scores,
    opened,
    save,
    trained,
    written,
)
from torch import nn
from torchmetrics.functional.image import peak_signal_noise_ratio


def picture(number, size):
    """Patches of colour, with slightly soft edges."""
    cells = np.random.default_rng(number).integers(30, 226, (5, 6, 3), dtype=np.uint8)
    return Image.fromarray(cells).resize(size[::-1], Image.Resampling.NEAREST).filter(ImageFilter.GaussianBlur(0.6))


def pairs(root, names=("noisy/{}.png", "clean/{}.png"), sizes=((32, 48),), count=8, scale=1, mode="RGB", first=0):
    made = []
    for number in range(count):
        height, width = sizes[number % len(sizes)]
        target = picture(first + number, (scale * height, scale * width)).convert(mode)
        source = np.array(target.resize((width, height), Image.Resampling.BICUBIC), float)
        source += np.random.default_rng(number).normal(0, 20 * (scale == 1), source.shape)
        made.append((np.uint8(source.clip(0, 255).round()), np.array(target)))
        for name, image in zip(names, made[-1], strict=True):
            save(image, root / name.format(number))
    return made


def batch(image):
    return torch.tensor(np.atleast_3d(np.array(image))).permute(2, 0, 1)[None] / 255


def mean_psnr(answers, made):
    each = [
        peak_signal_noise_ratio(own.clamp(0, 1), batch(target), 1.0)
        for own, (_, target) in zip(answers, made, strict=True)
    ]
    return float(np.mean(each))


def upscaler(channels=3):
    return nn.Sequential(
        nn.Conv2d(channels, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 4 * channels, 1), nn.PixelShuffle(2)
    )


@pytest.mark.parametrize(
    ("names", "scale"),
    [
        (("noisy/{}.png", "clean/{}.png"), 1),
        (("input/{}.png", "target/{}.png"), 1),
        (("train/noisy/{}.jpg", "train/GT/{}.png"), 1),
        (("blurred/{}.png", "original/{}.png"), 1),
        (("scene{}/NOISY_SRGB.png", "scene{}/GT_SRGB.png"), 1),
        (("low_res/{}.png", "high_res/{}.png"), 2),
        (("DIV2K_train_LR_bicubic/X3/{}x3.png", "DIV2K_train_HR/{}.png"), 3),
    ],
)
def test_each_image_finds_its_target(tmp_path, names, scale):
    pairs(tmp_path, names, scale=scale)
    found = inspected(tmp_path)
    assert (found["samples"], found["target"]["kind"], found["pairs"]["images"]["scale"]) == (8, "images", scale)


@pytest.mark.parametrize(("make", "scale"), [(lambda: UNet(3), 1), (upscaler, 2)], ids=["denoiser", "upscaler"])
def test_first_steps_match_pytorch(tmp_path, make, scale):
    made, module = pairs(tmp_path / "set", scale=scale), built(make)
    model = exported(module, tmp_path / "m.onnx")
    run = trained(tmp_path / "run", model, tmp_path / "set", steps=4, batch_size=4, **PLAIN)
    inputs, targets = (torch.cat([batch(pair[side]) for pair in made]) for side in (0, 1))
    optimizer = torch.optim.SGD(module.parameters(), 0.1)
    for part in [slice(0, 4), slice(4, 8)] * 2:
        optimizer.zero_grad()
        nn.functional.mse_loss(module(inputs[part]), targets[part]).backward()
        optimizer.step()
    for name, value in module.named_parameters():
        np.testing.assert_allclose(weights(run / "last.onnx")[name], value.detach(), atol=1e-5, err_msg=name)


@pytest.mark.parametrize(("scale", "mode"), [(1, "RGB"), (2, "L")], ids=["denoiser", "upscaler"])
def test_the_starter_beats_its_input_and_scores_the_same_in_onnxruntime(tmp_path, scale, mode):
    pairs(tmp_path / "set/train", sizes=[(25, 31), (30, 24)], count=16, scale=scale, mode=mode)
    held = pairs(tmp_path / "set/val", sizes=[(33, 47), (21, 20)], count=4, scale=scale, mode=mode, first=50)
    run = trained(tmp_path / "run", tmp_path / "set", steps=120)
    reported, (session, _) = last_scores(run), opened(run / "last.onnx")
    answers = [torch.from_numpy(session.run(None, {"image": batch(source).numpy()})[0]) for source, _ in held]
    assert reported["psnr"] == pytest.approx(mean_psnr(answers, held), abs=1e-3)
    plain = [batch(Image.fromarray(own).resize(target.shape[1::-1], Image.Resampling.BICUBIC)) for own, target in held]
    assert reported["psnr_gain"] == pytest.approx(reported["psnr"] - mean_psnr(plain, held), abs=0.1)
    assert reported["psnr_gain"] > 1
    assert evaluated(run / "last.onnx", tmp_path / "set") == pytest.approx(reported, abs=1e-4)
    for image, answer in zip(
        written(run / "last.onnx", tmp_path / "set/val", tmp_path / "out", "image"), answers, strict=True
    ):
        assert image.mode == mode and (batch(image) - answer.clamp(0, 1)).abs().max() < 0.51 / 255
    by_manual = manual.restore(*manual.load(run / "last.onnx"), tmp_path / "set/val/noisy/0.png")
    assert (batch(by_manual) - answers[0].clamp(0, 1)).abs().max() < 0.51 / 255
    [baselines] = json.loads((run / "baselines.json").read_text())
    assert baselines["constant"]["psnr"] < baselines["start"]["psnr"] < reported["psnr"]
    assert (run / "report.html").read_text().count("data:image/png") >= 3


@pytest.mark.parametrize(
    ("make", "how", "size"),
    [(upscaler, dict(dynamic_axes=None), (70, 101)), (upscaler, {}, (600, 901)), (lambda: UNet(3), {}, (33, 47))],
    ids=["fixed size", "large", "odd size"],
)
def test_an_image_of_any_size_is_answered_as_a_whole(tmp_path, make, how, size):
    module, source = built(make), picture(0, size)
    source.save(tmp_path / "a.png")
    model = exported(module, tmp_path / "m.onnx", **how)
    [image] = written(model, tmp_path / "a.png", tmp_path / "out", "image", task="image-to-image")
    padded = nn.functional.pad(batch(source), (0, 1, 0, 1), "replicate") if make is not upscaler else batch(source)
    expected = module(padded).clamp(0, 1)[..., : image.height, : image.width]
    assert image.size[::-1] == tuple(side * (1 + (make is upscaler)) for side in size)
    assert (batch(image) - expected).abs().max() < 0.51 / 255


def test_patches_and_their_targets_stay_aligned(tmp_path):
    for number in range(8):
        source = np.random.default_rng(number).integers(0, 256, (70 + 9 * number, 131, 3), dtype=np.uint8)
        save(source, tmp_path / f"set/lr/{number}.png")
        save(source.repeat(3, 0).repeat(3, 1), tmp_path / f"set/hr/{number}.png")
    copier = nn.Conv2d(3, 3, 1, bias=False)
    copier.weight.data = torch.eye(3).reshape(3, 3, 1, 1)
    model = exported(nn.Sequential(copier, nn.Upsample(scale_factor=3)), tmp_path / "m.onnx")
    run = trained(tmp_path / "run", model, tmp_path / "set", steps=5, lr=0)
    assert max(row["loss"] for row in logged(run, "train")) < 1e-10 and last_scores(run)["psnr"] == 100


def test_a_run_resumes_to_the_same_bytes_and_workers_share_it(tmp_path):
    pairs(tmp_path / "set", sizes=[(70, 90), (81, 66)], count=20)
    paths = exported(built(UNet, 3), tmp_path / "m.onnx"), tmp_path / "set"
    options = dict(schedule="constant", eval_every=3, val=0.2)
    whole = trained(tmp_path / "whole", *paths, steps=6, **options)
    parts = trained(trained(tmp_path / "parts", *paths, steps=3, **options), *paths, steps=6, resume=True)
    assert (parts / "last.onnx").read_bytes() == (whole / "last.onnx").read_bytes()
    shared = trained(tmp_path / "shared", *paths, steps=6, workers=2, **options)
    assert last_scores(shared) == pytest.approx(last_scores(whole), abs=0.01)


def test_masks_beside_the_pairs_are_left_out_on_request(tmp_path):
    for number, (_, clean) in enumerate(pairs(tmp_path / "set")):
        save(clean[..., 0] > 128, tmp_path / f"set/masks/{number}.png")
    run = trained(tmp_path / "run", tmp_path / "set", task="image-to-image", steps=1)
    assert last_scores(run)["psnr"] > 20


def test_what_does_not_fit_is_refused(tmp_path):
    pairs(tmp_path / "set")
    data, out, denoiser = tmp_path / "set", tmp_path / "run", exported(built(UNet, 3), tmp_path / "a.onnx")
    assert "scales images by 2" in refused("train", exported(built(upscaler), tmp_path / "b.onnx"), data, out=out)
    assert "--task classify" in refused("train", exported(built(UNet, 5), tmp_path / "c.onnx"), data, out=out)
    assert "--augment" in refused("train", denoiser, data, out=out, augment="colour")
    assert "--task semantic or --task image-to-image" in refused("predict", denoiser, data / "noisy")
    save(picture(0, (30, 48)), data / "clean/3.png")
    assert "clean/3.png: the target is 30x48" in refused("train", denoiser, data, out=out)
