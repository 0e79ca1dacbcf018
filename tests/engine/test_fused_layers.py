"""Exported transformers reach the fused kernels, and train as they do in PyTorch."""

import os
import re
import warnings

import numpy as np
import onnx
import pytest
import torch
import transformers
from conftest import logged, onnxfit
from onnx import helper, numpy_helper

CLASSES, TOKENS, RATE, STEPS = 4100, 40, 0.3, 3
SIZES = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=4)
DECODER = dict(vocab_size=CLASSES, num_key_value_heads=2, tie_word_embeddings=True, initializer_range=0.2, **SIZES)
MODELS = {
    "bert": ("BertForMaskedLM", dict(vocab_size=CLASSES, initializer_range=0.2, pad_token_id=None, **SIZES)),
    "gpt2": ("GPT2LMHeadModel", dict(vocab_size=CLASSES, n_embd=32, n_layer=1, n_head=4, initializer_range=0.2)),
    "llama": ("LlamaForCausalLM", DECODER),
    "qwen2": ("Qwen2ForCausalLM", DECODER),
    "vit": ("ViTForImageClassification", dict(image_size=16, patch_size=4, num_labels=5, **SIZES)),
}
EXPORTERS = {"script": dict(dynamo=False, opset_version=17), "dynamo": {}, "opset 23": dict(opset_version=23)}
USUAL = [("bert", "eager", "script"), ("gpt2", "sdpa", "script"), ("llama", "sdpa", "dynamo")]
USUAL += [("qwen2", "eager", "script"), ("llama", "sdpa", "opset 23"), ("vit", "sdpa", "script")]
ALL = [(name, kind, exporter) for name in MODELS for kind in ["eager", "sdpa"] for exporter in EXPORTERS]


class Logits(torch.nn.Module):
    """Token 0 is padding."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if x.is_floating_point():
            return self.model(x).logits
        return self.model(input_ids=x, attention_mask=x > 0, use_cache=False).logits


def train(folder, x, target):
    """The losses of some steps, and the kinds of kernel that they took."""
    np.savez(folder / "data.npz", x=x, target=target)
    plain = dict(optimizer="sgd", lr=RATE, momentum=0, schedule="constant", head="keep", val="none", threads=1)
    report = onnxfit(
        "train",
        folder / "model.onnx",
        folder / "data.npz",
        out=folder / "run",
        steps=STEPS,
        batch_size=len(x),
        profile=True,
        **plain,
    )
    kinds = re.findall(r"^ +[\d.]+ +[\d.]+% +\S+  (\w+)$", report, re.MULTILINE)
    return [row["loss"] for row in logged(folder / "run", "train")], set(kinds)


@pytest.mark.parametrize(("name", "attention", "exporter"), ALL if os.environ.get("ONNXFIT_ALL_CASES") else USUAL)
def test_an_export_is_fused_and_trains_as_its_twin_does(name, attention, exporter, tmp_path):
    torch.manual_seed(0)
    kind, settings = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    module = Logits(kind(kind.config_class(attn_implementation=attention, **settings))).eval()
    if name == "vit":
        x, target = torch.randn(4, 3, 16, 16), torch.arange(4)
    else:
        x = torch.randint(1, CLASSES, (14, TOKENS)) * (torch.arange(TOKENS) < torch.arange(14)[:, None] * 3 + 4)
        target = torch.where(x > 0, x.roll(-1, 1), -100)
    axes = {0: "batch"} if name == "vit" else {0: "batch", 1: "tokens"}
    script = dict(dynamic_axes={"x": axes}, do_constant_folding=False, keep_initializers_as_inputs=True)
    how = EXPORTERS[exporter] | (script if exporter == "script" else dict(dynamic_shapes=[axes], verbose=False))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        # Exporters merge equal weights, and leave out a bias of zeros.
        for weight in module.parameters():
            weight += 0.02 * torch.randn_like(weight)
        torch.onnx.export(module, (x[-2:],), tmp_path / "model.onnx", input_names=["x"], **how)
    model = onnx.load(tmp_path / "model.onnx")
    del model.graph.input[1:]
    onnx.save(model, tmp_path / "model.onnx")

    losses, kinds = train(tmp_path, x.numpy(), target.numpy())
    wanted = {"Attention", "AttentionGrad"} | (set() if name == "vit" else {"LinearCrossEntropyGrad"})
    wanted |= {"RmsNormalize", "RmsNormalizeGrad", "Rotary"} if settings is DECODER else set()
    assert wanted <= kinds and not kinds & {"Softmax", "LinearCrossEntropy"}
    optimizer = torch.optim.SGD(module.parameters(), lr=RATE)
    for ours in losses:
        loss = torch.nn.functional.cross_entropy(module(x).flatten(0, -2), target.flatten())
        assert ours == pytest.approx(loss.item(), rel=2e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert len(losses) == STEPS


def test_onnxruntimes_decoder_operators_are_fused_and_train_as_pytorch_does(tmp_path):
    torch.manual_seed(0)
    x, target = torch.randn(3, 6, 16), torch.randint(0, 16, (3, 6))
    scale, packed = (torch.rand(16) + 0.5).requires_grad_(), (0.4 * torch.randn(16, 32)).requires_grad_()
    angles = torch.arange(6.0)[:, None] * torch.tensor([1.0, 0.1])
    stored = dict(scale=scale, packed=packed, cos=angles.cos(), sin=angles.sin())
    stored |= dict(lengths=torch.full((3,), 5).int(), total=torch.tensor(6).int())
    operands = ["qkv", "", "", "", "", "lengths", "total", "cos", "sin"]
    nodes = [
        helper.make_node("SimplifiedLayerNormalization", ["x", "scale"], ["normed"], axis=-1, epsilon=1e-3),
        helper.make_node("MatMul", ["normed", "packed"], ["qkv"]),
        helper.make_node(
            "GroupQueryAttention", operands, ["y"], domain="com.microsoft", num_heads=4, kv_num_heads=2, do_rotary=1
        ),
    ]
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [3, 6, 16])] for name in "xy"]
    tensors = [numpy_helper.from_array(value.detach().numpy(), name) for name, value in stored.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, "decoder", *ends, tensors), opset_imports=opsets, ir_version=10)
    onnx.save(model, tmp_path / "model.onnx")

    losses, kinds = train(tmp_path, x.numpy(), target.numpy())
    assert {"Attention", "AttentionGrad", "Rotary", "RmsNormalize"} <= kinds and len(losses) == STEPS
    optimizer = torch.optim.SGD([scale, packed], lr=RATE)
    for ours in losses:
        heads = (torch.nn.functional.rms_norm(x, [16], scale, 1e-3) @ packed).unflatten(2, (8, 4)).transpose(1, 2)
        turned = torch.complex(heads[..., :2], heads[..., 2:]) * torch.polar(torch.ones(()), angles)
        turned = torch.cat([turned.real, turned.imag], 3)
        y = torch.nn.functional.scaled_dot_product_attention(
            turned[:, :4], turned[:, 4:6], heads[:, 6:], is_causal=True, enable_gqa=True
        )
        loss = torch.nn.functional.cross_entropy(y.transpose(1, 2).reshape(18, 16), target.flatten())
        assert ours == pytest.approx(loss.item(), rel=2e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
