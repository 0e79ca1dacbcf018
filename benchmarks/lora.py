"""LoRA on a decoder with GSM8K, beside PEFT: tokens a second, and peak memory.

optimum-cli export onnx --model HuggingFaceTB/SmolLM2-135M-Instruct smollm2
python benchmarks/lora.py smollm2/model.onnx grade-school-math/grade_school_math/data/train.jsonl

Both sides take one epoch over the same samples, through the chat template, with adapters of rank 16 on every linear
layer. onnxfit's time is its whole run, with loading and saving, and PEFT's only its steps. Padding counts as no tokens.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import BINARY, launch, print_head, print_row

RANK, BATCH = 16, 8


def encoded(name: str, data: Path) -> list[tuple[list[int], int]]:
    """Each sample's tokens, and how many of them are its prompt."""
    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
    samples = []
    for row in map(json.loads, data.read_text().splitlines()):
        question, answer = {"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}
        prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True).input_ids
        samples.append((tokenizer.apply_chat_template([question, answer]).input_ids[:-1], len(prompt)))
    return samples


def with_peft(name: str, data: Path, threads: int) -> None:
    import peft
    import torch
    import transformers
    from torch.nn.utils.rnn import pad_sequence

    torch.set_num_threads(threads)
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model: Any = peft.get_peft_model(base, peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear"))
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, samples = torch.optim.AdamW(trained, 1e-3, fused=True), encoded(name, data)
    start = time.process_time()
    for at in range(0, len(samples), BATCH):
        batch = samples[at : at + BATCH]
        ids = pad_sequence([torch.tensor(ids) for ids, _ in batch], True)
        labels = pad_sequence([torch.tensor([-100] * prompt + ids[prompt:]) for ids, prompt in batch], True, -100)
        model(input_ids=ids, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    print(time.process_time() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the model on the hub")
    parser.add_argument("--samples", type=int, default=96)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--side", choices=["ours", "theirs", "peft"], help="peft is the process that theirs starts")
    arguments = parser.parse_args()
    if arguments.side == "peft":
        return with_peft(arguments.name, arguments.data, arguments.threads)
    with tempfile.TemporaryDirectory() as root:
        data, threads = Path(root, "train.jsonl"), arguments.threads
        data.write_text("".join(arguments.data.read_text().splitlines(keepends=True)[: arguments.samples]))
        tokens = sum(len(ids) for ids, _ in encoded(arguments.name, data))
        print_head("", "Tokens a CPU second", "Peak MiB")
        if arguments.side != "theirs":
            options = [f"--lora={RANK}", "--epochs=1", "--val=none", f"--threads={threads}", f"--out={root}/run"]
            done = launch(threads, BINARY, "train", arguments.model, data, *options)
            print_row("onnxfit", f"{tokens / done.cpu_seconds:.0f}", f"{done.mebibytes:.0f}")
        if arguments.side != "ours":
            options = [f"--name={arguments.name}", f"--threads={threads}", "--side=peft"]
            done = launch(threads, sys.executable, __file__, arguments.model, data, *options)
            print_row("PEFT", f"{tokens / float(done.output):.0f}", f"{done.mebibytes:.0f}")


if __name__ == "__main__":
    main()
