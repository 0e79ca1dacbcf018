"""Training decoders, judged by transformers, PEFT, and decoding the saved files in onnxruntime."""

import copy
import importlib.util
import json
import logging
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import peft
import pytest
import safetensors.numpy
import torch
import transformers
from conftest import logged, manual, onnxfit, refused, weights
from language_support import (
    TOPICS,
    decoder,
    encoder,
    interface,
    our_losses,
    scores,
    seeded,
    sentence,
    session_of,
    their_losses,
    written,
)
from onnx import TensorProto, helper
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_dynamic, quantize_static
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives a copy of the PyTorch model, its tokenizer, and the path of its export."""
    made = {}

    def model(kind, **how):
        if (key := json.dumps([kind, how])) not in made:
            made[key] = decoder(tmp_path_factory.mktemp(kind), kind, **how)
        return copy.deepcopy(made[key][0]), *made[key][1:]

    return model


def completions(count):
    random, topics = seeded(), list(TOPICS.values())
    chosen = (topics[random.integers(3)] for _ in range(count))
    return [{"prompt": f"{sentence(random)} {words[0]}", "completion": f" {words[1]} {words[2]}"} for words in chosen]


def labelled(tokenizer, pieces):
    """The ids and the labels of texts, each of which says whether it is learnt."""
    encoded = [(tokenizer(text).input_ids, is_learnt) for text, is_learnt in pieces]
    return [id for ids, _ in encoded for id in ids], [id if learnt else -100 for ids, learnt in encoded for id in ids]


def of_completions(tokenizer, rows):
    return [labelled(tokenizer, [(row["prompt"], False), (row["completion"] + "<|end|>", True)]) for row in rows]


def their_loss(model, samples):
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(one[at]) for one in samples], True, fill)
        for at, fill in enumerate([0, -100])
    )
    return model(input_ids=ids, labels=labels).loss


class Decoding:
    """Feeds onnxruntime a token at a time, with the cache if the model has one."""

    def __init__(self, session, head_size=8):
        self.session, self.ids = session, []
        past = [port for port in session.get_inputs() if port.name.startswith("past")]
        self.cache = {port.name: np.zeros((1, port.shape[1], 0, head_size), np.float32) for port in past}

    def inputs(self, new):
        known = len(self.ids) if self.cache else 0
        self.ids += new
        inputs = self.cache | {
            "input_ids": np.array([self.ids[known:]]),
            "attention_mask": np.ones((1, len(self.ids)), np.int64),
            "position_ids": np.arange(known, len(self.ids))[None],
            "use_cache_branch": np.array([known > 0]),
        }
        return {port.name: inputs[port.name] for port in self.session.get_inputs()}

    def logits(self, new):
        logits, *present = self.session.run(None, self.inputs(new))
        self.cache = dict(zip(self.cache, present, strict=True))
        return torch.tensor(logits[0, -1])


def decoded_loss(path, samples, head_size=8):
    session, terms = session_of(path), []
    for ids, labels in samples:
        decoding = Decoding(session, head_size)
        logs = [decoding.logits([id]).log_softmax(0) for id in ids[:-1]]
        terms += [-own[label].item() for own, label in zip(logs, labels[1:], strict=True) if label >= 0]
    return np.mean(terms)


def greedy(path, tokenizer, prompt, most):
    decoding, new, answer = Decoding(session_of(path)), tokenizer(prompt).input_ids, []
    while len(answer) < most and (new := [decoding.logits(new).argmax().item()]) != [0]:
        answer += new
    return tokenizer.decode(answer, skip_special_tokens=True)


def generated(model, data, **options):
    return [json.loads(line)["text"] for line in onnxfit("predict", model, data, threads=1, **options).splitlines()]


def merged(without, cached, path):
    """One file with both graphs as the branches of an If, and their weights outside, as Optimum wrote them."""
    plain, model = onnx.load(without), onnx.load(cached)
    same = {one.raw_data: one.name for one in model.graph.initializer}
    names = {one.name: same[one.raw_data] for one in plain.graph.initializer}
    for node in plain.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    graph, branches = model.graph, {}
    for side, own in {"else": plain.graph, "then": graph}.items():
        nodes = [*own.node, *(helper.make_node("Identity", [one.name], [f"{side}/{one.name}"]) for one in graph.output)]
        for node in nodes:
            for ports in (node.input, node.output):
                ports[:] = [f"{side}_{name}" if name in [one.name for one in graph.output] else name for name in ports]
        outputs = [helper.make_empty_tensor_value_info(f"{side}/{one.name}") for one in graph.output]
        branches[f"{side}_branch"] = helper.make_graph(nodes, side, [], outputs)
    choice = helper.make_node("If", ["use_cache_branch"], [one.name for one in graph.output], **branches)
    graph.ClearField("node")
    graph.node.append(choice)
    graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    onnx.save(model, path)


def quantized(source, folder, how):
    shutil.copytree(source.parent, folder)
    path = folder / "model.onnx"
    if how == "dynamic":
        quantize_dynamic(source, path, per_channel=True)
    elif how == "static":

        class Samples(CalibrationDataReader):
            def __init__(self):
                decoding = Decoding(session_of(source))
                decoding.logits([5])
                self.inputs = iter([decoding.inputs(list(range(200, 340)))])

            def get_next(self):
                return next(self.inputs, None)

        quantize_static(source, path, Samples(), op_types_to_quantize=["Gemm"], per_channel=True)
    else:
        logging.disable(logging.INFO)
        settings = {
            "4 bits": dict(is_symmetric=True),
            "4 bits and tables": dict(op_types_to_quantize=("MatMul", "Gather")),
            "4 bits as QDQ": dict(quant_format=QuantFormat.QDQ, is_symmetric=True),
        }
        quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=16, **settings[how])
        quantizer.process()
        onnx.save(quantizer.model.model, path)
    return path


@pytest.mark.parametrize("kind", ["GPT2", "Llama", "Qwen2"])
def test_the_first_steps_match_transformers(tmp_path, models, kind):
    model, tokenizer, path = models(kind)
    samples, data = of_completions(tokenizer, rows := completions(6)), written(tmp_path / "a.jsonl", rows)
    theirs = their_losses(model, lambda: their_loss(model, samples), 3, 0.1)
    options = {"workers": 2} if kind == "Llama" else {}
    assert our_losses(path, data, tmp_path / "run", 6, 3, 0.1, **options) == pytest.approx(theirs, rel=1e-3)
    # With tied weights, this holds only if the saved file has both uses of them right.
    assert decoded_loss(tmp_path / "run/last.onnx", samples) == pytest.approx(
        their_loss(model, samples).item(), rel=1e-3
    )


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
def test_adapters_match_peft_and_are_merged(tmp_path, models, kind):
    model, tokenizer, path = models(kind)
    samples, data = of_completions(tokenizer, rows := completions(6)), written(tmp_path / "a.jsonl", rows)
    our_losses(path, data, tmp_path / "start", 6, 1, 0, lora=4)
    drawn = safetensors.numpy.load_file(next((tmp_path / "start").glob("checkpoints/*/weights.safetensors")))
    config = peft.LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", fan_in_fan_out=kind == "GPT2")
    model, stored = peft.get_peft_model(model, config), weights(path)
    layers = [layer for layer in model.modules() if isinstance(layer, peft.tuners.lora.LoraLayer)]
    assert len(drawn) == 2 * len(layers)
    for layer in layers:
        matrix = (layer.weight if kind == "GPT2" else layer.weight.T).numpy()
        (name,) = (name for name, own in stored.items() if np.array_equal(own, matrix))
        layer.lora_A["default"].weight.data = torch.tensor(drawn[f"{name}.lora_A"].T.copy())
    theirs = their_losses(model, lambda: their_loss(model, samples), 4, 0.5)
    assert our_losses(path, data, tmp_path / "run", 6, 4, 0.5, lora=4) == pytest.approx(theirs, rel=1e-3)
    assert decoded_loss(saved := tmp_path / "run/last.onnx", samples) == pytest.approx(
        their_loss(model, samples).item(), rel=1e-3
    )
    assert interface(saved) == interface(path) and not any("lora" in name for name in weights(saved))
    onnx.checker.check_model(saved, full_check=True)


def test_the_loss_counts_what_each_form_is_to_teach(tmp_path, models):
    model, tokenizer, path = models("Qwen2")
    rows = completions(5)
    turn = lambda role, text: {"role": role, "content": text}  # noqa: E731
    chats = [[turn("user", row["prompt"]), turn("assistant", row["completion"])] for row in rows]
    long_chats = [
        [turn("system", "a"), *chat, turn("user", "assistant"), turn("assistant", "assistant")] for chat in chats
    ]

    def of_chat(chat):
        pieces = []
        for message in chat:
            pieces += [(f"<|start|>{message['role']}\n", False)]
            pieces += [(message["content"].strip() + "<|end|>", message["role"] == "assistant"), ("\n", False)]
        assert "".join(text for text, _ in pieces) == tokenizer.apply_chat_template(chat, tokenize=False)
        return labelled(tokenizer, pieces)

    shared = [
        [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in chat]
        for chat in chats
    ]
    pd.DataFrame({"messages": long_chats}).to_parquet(tmp_path / "chats.parquet")
    reordered = [[{"content": m["content"], "role": m["role"].title()} for m in chat] for chat in long_chats]
    pd.DataFrame({"messages": reordered}).to_parquet(tmp_path / "reordered.parquet")
    pd.read_parquet(tmp_path / "chats.parquet").to_csv(tmp_path / "chats.csv", index=False)
    with_number = [*rows, {"prompt": "the atm:", "completion": "1,000"}]
    pd.DataFrame(with_number).to_csv(tmp_path / "completions.csv", index=False)
    (tmp_path / "plain.txt").write_bytes("the card, the cash\r\nand, zoë\r".encode())
    forms = {
        "texts": (
            [{"text": row["prompt"], "source": "web"} for row in rows],
            [labelled(tokenizer, [(row["prompt"] + "<|end|>", True)]) for row in rows],
        ),
        "chats": ([{"messages": chat} for chat in long_chats], map(of_chat, long_chats)),
        "shared": ([{"conversations": chat} for chat in shared], map(of_chat, chats)),
        "alpaca": (
            [dict(instruction=row["prompt"], input="", output=row["completion"]) for row in rows],
            map(of_chat, chats),
        ),
        "turns": ([dict(prompt=chat[:1], completion=chat[1:]) for chat in chats], map(of_chat, chats)),
        "chats.parquet": (None, map(of_chat, long_chats)),
        "reordered.parquet": (None, map(of_chat, long_chats)),
        "chats.csv": (None, map(of_chat, long_chats)),
        "completions.csv": (None, of_completions(tokenizer, with_number)),
        "summaries": ([dict(text=row["prompt"], response=row["completion"]) for row in rows], map(of_chat, chats)),
        "plain.txt": (None, [labelled(tokenizer, [("the card, the cash\nand, zoë\n", True)])]),
    }
    for name, (own, samples) in forms.items():
        ours = scores(path, written(tmp_path / f"{name}.jsonl", own) if own else tmp_path / name)
        assert ours["loss"] == pytest.approx(their_loss(model, list(samples)).item(), rel=1e-4), name
        assert ours["perplexity"] == pytest.approx(np.exp(ours["loss"]))


def test_each_token_of_a_long_text_is_learnt_once(tmp_path, models):
    model, tokenizer, path = models("GPT2")
    ids = tokenizer((text := sentence(seeded(), least=300, most=301)) + "<|end|>").input_ids
    windows = [torch.tensor(ids[max(0, end - 17) : end]) for end in range(len(ids), 1, -16)]
    sums = [
        torch.nn.functional.cross_entropy(model(one[None, :-1]).logits[0], one[1:], reduction="sum") for one in windows
    ]
    data = written(tmp_path / "a.jsonl", [{"text": text}])
    assert scores(path, data, max_length=16)["loss"] == pytest.approx(sum(sums).item() / (len(ids) - 1), rel=1e-4)
    assert "at most 192 tokens" in refused("eval", path, data, max_length=500)


@pytest.mark.parametrize("how", [{}, {"positions": False}, {"cache": False}])
def test_predict_decodes_as_onnxruntime_does(tmp_path, models, how):
    _, tokenizer, path = models("GPT2", **how)
    random, most = seeded(), 6 if how else 140
    prompts = [sentence(random, most=9) for _ in range(3)]
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    framed = [f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n" for prompt in prompts]
    theirs = [greedy(path, tokenizer, prompt, most) for prompt in framed]
    assert generated(path, tmp_path / "prompts.txt", max_new_tokens=most) == theirs


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        ("Qwen2", None),
        ("GPT2", "merged"),
        ("Llama", "4 bits"),
        ("Qwen2", "4 bits and tables"),
        ("Llama", "4 bits as QDQ"),
        ("Llama", "dynamic"),
        ("GPT2", "static"),
    ],
)
def test_the_saved_file_has_learnt_when_onnxruntime_decodes_it(tmp_path, models, kind, how):
    _, tokenizer, path = models(kind)
    if how == "merged":
        shutil.copytree(path.parent, tmp_path / "model")
        merged(models(kind, cache=False, presents=True)[2], path, path := tmp_path / "model/model.onnx")
    elif how:
        path = quantized(path, tmp_path / "model", how)
    rows = completions(136)
    held, samples = written(tmp_path / "held.jsonl", rows[:8]), of_completions(tokenizer, rows[:8])
    options = {"lora": 8} if how == "merged" else {}
    onnxfit(
        "train",
        path,
        written(tmp_path / "a.jsonl", rows[8:]),
        val=held,
        epochs=6,
        out=tmp_path / "run",
        threads=1,
        **options,
    )
    saved, reported = tmp_path / "run/last.onnx", logged(tmp_path / "run", "eval")[-1]["metrics"]["loss"]
    before, after = decoded_loss(path, samples), decoded_loss(saved, samples)
    # onnxruntime rounds activations too, and in a dynamic file by the range of each call.
    assert after < 0.8 * before and after == pytest.approx(reported, rel=0.03 if how in ("dynamic", "static") else 1e-3)
    assert scores(saved, held)["loss"] == pytest.approx(reported, rel=1e-3) and interface(saved) == interface(path)
    if how in (None, "merged"):
        assert generated(saved, held, max_new_tokens=8) == [
            greedy(saved, tokenizer, row["prompt"], 8) for row in rows[:8]
        ]
        session, notes = manual.load(saved)
        prompt = rows[0]["prompt"]
        assert manual.generate(session, notes, prompt, 8) == greedy(saved, tokenizer, prompt, 8)
        chat, framed = [{"role": "user", "content": prompt}], f"<|start|>user\n{prompt}<|end|>\n<|start|>assistant\n"
        assert manual.prompt_ids(manual.tokenizer_of(notes), notes["criterion"], chat) == tokenizer(framed).input_ids
        return
    old, new = ({one.name: one for one in onnx.load(file).graph.initializer} for file in (path, saved))
    added = {name for name in new if name not in old or new[name].raw_data != old[name].raw_data}
    assert added and all("lora" in name for name in added)
    onnx.checker.check_model(saved, full_check=True)
    onnxfit("train", saved, held, val="none", steps=1, out=tmp_path / "again", threads=1)
    assert {one.name for one in onnx.load(tmp_path / "again/last.onnx").graph.initializer} == set(new)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_exports_of_onnxruntime_genai_train(tmp_path, models, precision):
    tokenizer = models("Llama")[1]
    sizes = dict(
        hidden_size=64, intermediate_size=64, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=1
    )
    config = transformers.Qwen2Config(
        vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    transformers.Qwen2ForCausalLM(config).save_pretrained(tmp_path / "torch")
    tokenizer.save_pretrained(tmp_path / "torch")
    builder = Path(importlib.util.find_spec("onnxruntime_genai").origin).with_name("models") / "builder.py"
    words = f"-i torch -o model -c cache -e cpu -p {precision} --extra_options hf_token=false".split()
    subprocess.run([sys.executable, builder, *words], cwd=tmp_path, check=True, capture_output=True)
    tokenizer.save_pretrained(tmp_path / "model")
    path, rows = tmp_path / "model/model.onnx", completions(64)
    data, samples = written(tmp_path / "a.jsonl", rows), of_completions(tokenizer, rows)
    onnxfit("train", path, data, val="none", steps=30, out=tmp_path / "run", threads=1)
    after = decoded_loss(saved := tmp_path / "run/last.onnx", samples, 16)
    assert after < 0.9 * decoded_loss(path, samples, 16) and interface(saved) == interface(path)
    assert scores(saved, data)["loss"] == pytest.approx(after, rel=0.01)


def test_an_answer_runs_from_the_prompts_end_to_the_templates_closing_token(tmp_path, models):
    template = "{% for m in messages %}{{ 'not ' * (m.role == 'assistant') + m.content + '<|start|>' }}{% endfor %}"
    path, rows = models("Llama", template=template)[2], [{"question": "the atm", "answer": "in oslo"}] * 8
    data = written(tmp_path / "a.jsonl", rows)
    onnxfit("train", path, data, val="none", steps=60, lr=0.01, out=tmp_path / "run", threads=1)
    assert generated(tmp_path / "run/last.onnx", data, max_new_tokens=20)[0] == "not in oslo"


def test_a_corpus_is_learnt_whole_whatever_comes_with_it(tmp_path, models):
    path, random = models("Llama")[2], seeded()
    (folder := tmp_path / "books").mkdir()
    for name in ["Girl on the Train.txt", "Emma.txt", "notes.rst"]:
        (folder / name).write_text(sentence(random, least=60, most=61))
    alone = [scores(path, file)["loss"] for file in folder.iterdir()]
    (folder / "package.json").write_text("{}")
    (folder / "metadata.csv").write_text("file,year\nEmma.txt,1815\n")
    whole = scores(path, folder)["loss"]
    assert min(alone) < whole < max(alone) and whole == pytest.approx(np.mean(alone), rel=0.01)
    rows = [{"text": sentence(random), "url": f"u{at}", "score": at / 7} for at in range(40)]
    assert "--task generate learns the texts" in refused("eval", path, written(tmp_path / "a.jsonl", rows))


def test_a_quantized_encoder_gets_a_new_head_and_adapters(tmp_path):
    _, tokenizer, source = encoder(tmp_path / "float")
    path, random = quantized(source, tmp_path / "model", "dynamic"), seeded()
    rows = [{"text": sentence(random, TOPICS[label]), "label": label} for label in list(TOPICS) * 40]
    data = written(tmp_path / "a.jsonl", rows)
    assert "only adapters" in refused("train", path, data, lora=0, out=tmp_path / "run")
    onnxfit("train", path, data, epochs=20, out=tmp_path / "run", threads=1)
    inputs = dict(tokenizer([row["text"] for row in rows], padding=True, return_tensors="np"))
    assert session_of(tmp_path / "run/last.onnx").run(None, inputs)[0].argmax(1).tolist() == [0, 1, 2] * 40
    assert "MatMulInteger" in {node.op_type for node in onnx.load(tmp_path / "run/last.onnx").graph.node}


def test_adapters_are_the_default_where_all_would_not_fit_and_a_resume_keeps_them(tmp_path, models):
    _, _, path = models("Llama")
    data, options = written(tmp_path / "a.jsonl", completions(60)), dict(schedule="constant", threads=1)
    onnxfit("train", path, data, steps=3, out=tmp_path / "cut", memory_limit="250MiB", **options)
    assert "lora = 16" in (tmp_path / "cut/config.toml").read_text()
    onnxfit("train", path, data, steps=9, out=tmp_path / "cut", resume=True)
    onnxfit("train", path, data, steps=9, out=tmp_path / "whole", lora=16, **options)
    assert (tmp_path / "cut/last.onnx").read_bytes() == (tmp_path / "whole/last.onnx").read_bytes()


def test_what_cannot_be_learnt_is_named(tmp_path, models):
    rows = [row | {"completion": row["prompt"]} for row in completions(30)]
    data, run = written(tmp_path / "a.jsonl", rows), tmp_path / "run"
    assert "is no decoder" in refused("train", encoder(tmp_path / "masked", "BertForMaskedLM")[2], data, out=run)
    assert "no starter for generating text" in refused("train", data, out=run)
    chats = [{"messages": [{"role": "user", "content": row["prompt"]}]} for row in completions(30)]
    assert "row 1: `messages`: no message is the assistant's" in refused(
        "eval", models("Llama")[2], written(data, chats)
    )
    assert "no chat_template.jinja" in refused("eval", models("GPT2", template=None)[2], data)


def test_a_damaged_tokenizer_or_an_endless_template_is_refused(tmp_path, models):
    source, data = models("Llama")[2], written(tmp_path / "a.jsonl", [{"question": "the atm", "answer": "in oslo"}])
    model = shutil.copytree(source.parent, tmp_path / "model") / source.name
    model.with_name("chat_template.jinja").write_text("{% for _ in range(9999) %}{{ 'a' * 999999 }}{% endfor %}")
    assert "chat template makes it longer than the limit" in refused("eval", model, data)

    sound = json.loads(model.with_name("tokenizer.json").read_text())
    pieces = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    processor = {"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": {}}
    for damage, words in [
        ({"model": sound["model"] | {"continuing_subword_prefix": "#" * 99}}, "tokenizer.json: it is"),
        ({"post_processor": processor}, "tokenizer.json: its `post_processor` is damaged"),
    ]:
        model.with_name("tokenizer.json").write_text(json.dumps(sound | damage))
        assert words in refused("eval", model, data)


def test_a_decoder_classifies_texts_that_have_labels(tmp_path, models):
    random = seeded()
    rows = [{"text": sentence(random, TOPICS[label]), "topic": label} for label in list(TOPICS) * 40]
    onnxfit("train", models("Llama")[2], written(tmp_path / "a.jsonl", rows), epochs=8, out=tmp_path / "run", threads=1)
    assert logged(tmp_path / "run", "eval")[-1]["metrics"]["accuracy"] > 0.9


def test_a_summary_does_not_take_a_labels_place(tmp_path, models):
    path, random = models("Llama")[2], seeded()
    reviews = [{"text": sentence(random, least=6, most=9), "summary": sentence(random, least=4)} for _ in range(60)]
    data = written(tmp_path / "a.jsonl", [row | {"label": "ab"[at % 2]} for at, row in enumerate(reviews)])
    onnxfit("train", path, data, steps=1, out=tmp_path / "run", threads=1)
    assert "accuracy" in logged(tmp_path / "run", "eval")[-1]["metrics"]
    written(data, [row | {"rating": at % 5} for at, row in enumerate(reviews)])
    assert "`rating` may be a label" in refused("train", path, data, out=tmp_path / "other")
