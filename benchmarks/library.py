"""A `Predictor` beside onnxruntime, and a Python reader beside PyTorch's DataLoader. The sides take turns.

    python benchmarks/library.py TEXT_MODEL TOKENIZER IMAGE_MODEL PHOTOS

Both models are classifiers that onnxfit saved, the second for square crops. PHOTOS is a folder of JPEG files.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxfit
import onnxruntime
import torch
from common import print_head, print_row
from numpy.typing import NDArray
from PIL import Image
from tokenizers import Tokenizer

TEXT = "I ordered a new card two weeks ago, and it has still not arrived."


def pixels(path: Path, size: int = 224) -> NDArray[np.float32]:
    image = Image.open(path).convert("RGB")
    side = min(image.size) * 224 / 256
    left, top = (image.width - side) / 2, (image.height - side) / 2
    crop = image.resize((size, size), Image.Resampling.BILINEAR, (left, top, left + side, top + side))
    return np.ascontiguousarray((np.asarray(crop, np.float32).transpose(2, 0, 1) - 114) / 58)


class Photos(onnxfit.ChunkReader, torch.utils.data.Dataset[dict[str, NDArray[np.float32]]]):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, NDArray[np.float32]]:
        return {"image": pixels(self.paths[index])}

    def chunk_count(self) -> int:
        return 1

    def read_chunk(self, index: int) -> range:
        return range(len(self.paths))

    def decode(self, record: int, random: np.random.Generator) -> dict[str, NDArray[np.float32]]:
        return self[record]


def compare(name: str, rounds: int, calls: int, *sides: Callable[[], object]) -> None:
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds + 1):
        for side, own in zip(sides, times, strict=True):
            # The other side's threads spin for a while after their last work.
            time.sleep(0.2)
            started = time.perf_counter()
            for _ in range(calls):
                side()
            own.append((time.perf_counter() - started) / calls * 1000)
    ours, theirs = (statistics.median(own[1:]) for own in times)
    print_row(name, f"{ours:.1f}", f"{theirs:.1f}", f"{ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("text_model", "tokenizer", "image_model", "photos"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    settings, threads = onnxruntime.SessionOptions(), arguments.threads
    settings.intra_op_num_threads = threads
    models = arguments.text_model, arguments.image_model
    our_text, our_image = (onnxfit.Predictor(model, threads=threads) for model in models)
    their_text, their_image = (onnxruntime.InferenceSession(model, settings) for model in models)
    tokenizer, paths = Tokenizer.from_file(str(arguments.tokenizer)), sorted(arguments.photos.rglob("*.jpg"))[:512]
    tokenizer.no_padding()

    def tokenize_and_run() -> object:
        found = tokenizer.encode(TEXT)
        arrays = {"input_ids": found.ids, "attention_mask": found.attention_mask, "token_type_ids": found.type_ids}
        return their_text.run(None, {input.name: np.array([arrays[input.name]]) for input in their_text.get_inputs()})

    def decode_and_run() -> object:
        (image,) = their_image.get_inputs()
        return their_image.run(None, {image.name: pixels(paths[0], image.shape[-1])[None]})

    print_head("Work", "onnxfit, ms", "The other, ms", "Ratio")
    compare("One text, beside onnxruntime", 9, 30, lambda: our_text.predict({"text": [TEXT]}), tokenize_and_run)
    compare("One image, beside onnxruntime", 9, 10, lambda: our_image.predict(paths[0]), decode_and_run)
    for count in (1, threads):
        ours = onnxfit.Loader(Photos(paths), 32, loader_threads=count)
        theirs = torch.utils.data.DataLoader(Photos(paths), 32, True, num_workers=count, persistent_workers=True)
        epochs = [lambda loader=loader: sum(1 for _ in loader) for loader in (ours, theirs)]
        compare(f"{len(paths)} photographs, beside a DataLoader with as many workers: {count}", 3, 1, *epochs)


if __name__ == "__main__":
    main()
