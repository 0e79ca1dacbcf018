"""Small language models of transformers, their tokenizers, and their exports."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import tokenizers
import torch
import transformers
from conftest import logged, onnxfit

PEOPLE, PLACES = ["ann", "bob", "zoë", "carl"], ["oslo", "lyon", "new york", "rome"]
FILLER = ["the", "a", "saw", "met", "in", "was", "not", "today", "and", "left"]
TOPICS = {"card": ["visa", "pin", "chip"], "cash": ["atm", "coin", "note"], "loan": ["debt", "rate", "repay"]}
CORPUS = [" ".join([*PEOPLE, *PLACES, *FILLER, *(word for words in TOPICS.values() for word in words)])]
POSITIONS = 48
CHAT = (
    "{% for message in messages %}\n"
    "{{ '<|start|>' + message['role'] + '\\n' + message['content'].strip() + '<|end|>\\n' }}"
    "{% endfor %}\n"
    "{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)
# Plain SGD on the whole data at once, in its order.
PLAIN = dict(optimizer="sgd", schedule="constant", val="none", no_shuffle=True, weight_decay=0, threads=1)


def word_pieces():
    """Half of the words are whole tokens, and the others come in letters."""
    words, letters = CORPUS[0].split(), "abcdefghijklmnopqrstuvwxyzë"
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *letters, *(f"##{c}" for c in letters), ".", ",", *words[::2]]
    ids = {token: number for number, token in enumerate(dict.fromkeys(vocabulary))}
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token="[UNK]"))
    inner.normalizer = tokenizers.normalizers.BertNormalizer(strip_accents=False)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    inner.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        pad_token="[PAD]",
        model_max_length=POSITIONS,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )


def byte_pairs(**settings):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet, special = tokenizers.pre_tokenizers.ByteLevel.alphabet(), ["<|end|>", "<|start|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=352, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([*CORPUS, "user\nassistant\nsystem"], trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<|end|>", pad_token="<|end|>", **settings
    )


def exported(module, example, path, outputs, axes):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path.parent.mkdir(exist_ok=True)
        torch.onnx.export(
            module.eval(),
            tuple(example.values()),
            path,
            input_names=list(example),
            output_names=outputs,
            dynamic_axes=axes,
            dynamo=False,
            opset_version=18,
        )
    return path


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)[0]


def encoder(folder, kind="BertModel", tokenizer=None, **settings):
    """A BERT with no dropout, its tokenizer, and the path of its export."""
    torch.manual_seed(0)
    tokenizer = tokenizer or word_pieces()
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=48,
        max_position_embeddings=POSITIONS,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
        initializer_range=0.1,
        attn_implementation="eager",
        **settings,
    )
    model = getattr(transformers, kind)(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    example = {name: torch.ones(2, 7, dtype=torch.long) for name in ("input_ids", "attention_mask", "token_type_ids")}
    output = "last_hidden_state" if kind == "BertModel" else "logits"
    axes = {name: {0: "batch", 1: "tokens"} for name in [*example, output]}
    if "Sequence" in kind:
        axes[output] = {0: "batch"}
    return model, tokenizer, exported(Encoder(model), example, folder / "model.onnx", [output], axes)


class Decoder(torch.nn.Module):
    """Takes its inputs, and its cache, under the names that Optimum gives them."""

    def __init__(self, model, names, presents):
        super().__init__()
        self.model, self.names, self.presents = model, names, presents

    def forward(self, *given):
        inputs = {name: x for name, x in zip(self.names, given, strict=True) if not name.startswith("past")}
        past, cache = given[len(inputs) :], transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(**inputs, past_key_values=cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values) if self.presents)


def decoder(folder, kind, cache=True, presents=False, positions=True, template=CHAT):
    torch.manual_seed(0)
    tokenizer = byte_pairs(chat_template=template)
    common = dict(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, initializer_range=0.1)
    common["attn_implementation"] = "eager"
    if kind == "GPT2":
        no_dropout = dict(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
        config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=192, **no_dropout, **common)
    else:
        config = getattr(transformers, f"{kind}Config")(
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            max_position_embeddings=192,
            tie_word_embeddings=kind == "Llama",
            **common,
        )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    example = {"input_ids": torch.ones(2, 5, dtype=torch.long), "attention_mask": torch.ones(2, 5 + 3 * cache).long()}
    if positions:
        example["position_ids"] = torch.arange(5).repeat(2, 1)
    axes = {name: {0: "batch", 1: "all" if name == "attention_mask" else "tokens"} for name in [*example, "logits"]}
    entries = [f"{layer}.{part}" for layer in range(2 * (cache or presents)) for part in ("key", "value")]
    for entry in entries if cache else []:
        example[f"past_key_values.{entry}"] = torch.zeros(2, 4 if kind == "GPT2" else 2, 3, 8)
        axes |= {f"past_key_values.{entry}": {0: "batch", 2: "past"}, f"present.{entry}": {0: "batch", 2: "all"}}
    outputs = ["logits", *(f"present.{entry}" for entry in entries)]
    return (
        model,
        tokenizer,
        exported(Decoder(model, list(example), bool(entries)), example, folder / "model.onnx", outputs, axes),
    )


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def interface(path):
    graph = onnx.load(path).graph
    return [(port.name, port.type) for port in (*graph.input, *graph.output)]


def scores(model, data, **options):
    return json.loads(onnxfit("eval", model, data, json=True, threads=1, **options))


def their_losses(model, loss, steps, lr):
    optimizer, seen = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], lr), []
    for _ in range(steps):
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        seen.append(value.item())
    return seen


def our_losses(model, data, run, samples, steps, lr, **options):
    onnxfit("train", model, data, out=run, batch_size=samples, steps=steps, lr=lr, **PLAIN | options)
    return [row["loss"] for row in logged(run, "train")]


def sentence(random, words=FILLER, least=2, most=6):
    return " ".join(random.choice(words, random.integers(least, most)))


def seeded():
    return np.random.default_rng(0)
