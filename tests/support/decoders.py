"""Small decoders with random weights, in the layouts that optimum and onnxruntime-genai export, and plain decoding."""

import json

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

node = helper.make_node

VOCABULARY, HEADS, SIZE, LAYERS, CONTEXT = 96, 2, 16, 2, 256
WIDTH = HEADS * SIZE
START, END = 1, 2
KINDS = ("key", "value")


def _declared(name, shape, dtype=TensorProto.FLOAT):
    return helper.make_tensor_value_info(name, dtype, shape)


def _cached(name, length):
    return _declared(name, ["batch", HEADS, length, SIZE])


class _Graph:
    """Collects nodes. A weight depends only on its name, so that graphs which name the same one share it."""

    def __init__(self, prefix=""):
        self.prefix, self.nodes, self.weights = prefix, [], {}

    def add(self, op, *inputs, output=None, **attributes):
        output = output or f"{self.prefix}t{len(self.nodes)}"
        self.nodes.append(node(op, inputs, [output], **attributes))
        return output

    def weight(self, name, *shape):
        random = np.random.default_rng(list(name.encode()))
        scale = 1 if name.endswith("table") else 1.5 * shape[0] ** -0.5
        self.weights[name] = (random.standard_normal(shape) * scale).astype(np.float32)
        return name

    def integers(self, values):
        self.weights[f"constant {values}"] = np.array(values, np.int64)
        return f"constant {values}"

    def linear(self, x, name, width=WIDTH, output=None):
        return self.add("MatMul", x, self.weight(name, WIDTH, width), output=output)

    def heads(self, x, batch_of, output=None):
        """As exporters do, it takes the batch's size from the decoder's states, whatever `x` is made from."""
        batch = self.add("Gather", self.add("Shape", batch_of), self.integers([0]))
        shape = self.add("Concat", batch, self.integers([-1, HEADS, SIZE]), axis=0)
        return self.add("Transpose", self.add("Reshape", x, shape), perm=[0, 2, 1, 3], output=output)

    def attend(self, x, name, keys, values, bias=None):
        scores = self.add("MatMul", self.heads(self.linear(x, name), x), self.add("Transpose", keys, perm=[0, 1, 3, 2]))
        mixed = self.add("MatMul", self.add("Softmax", self.add("Add", scores, bias) if bias else scores), values)
        return self.add("Reshape", self.add("Transpose", mixed, perm=[0, 2, 1, 3]), self.integers([0, 0, WIDTH]))

    def norm(self, x, residual):
        self.weights["ones"] = np.ones(WIDTH, np.float32)
        return self.add("LayerNormalization", self.add("Add", x, residual), "ones")

    def model(self, inputs, outputs):
        weights = [numpy_helper.from_array(value, name) for name, value in self.weights.items()]
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, "test", inputs, outputs, weights)
        return helper.make_model(graph, ir_version=9, opset_imports=opsets)


def _concatenating(*, has_past, has_encoder, prefix=""):
    """Give a graph, its inputs and its outputs. Each layer joins the new keys and values to its past."""
    graph, own = _Graph(prefix), ".decoder" if has_encoder else ""
    inputs = [_declared("input_ids", ["batch", "tokens"], TensorProto.INT64)]
    outputs = [_declared("logits", ["batch", "tokens", VOCABULARY])]
    count = graph.add("Gather", graph.add("Shape", "input_ids"), graph.integers(1))
    start = graph.integers(0)
    if has_past:
        start = graph.add("Gather", graph.add("Shape", f"past_key_values.0{own}.key"), graph.integers(2))
    total = graph.add("Add", start, count)
    positions = graph.add("Range", start, total, graph.integers(1))
    seen = graph.add("Range", graph.integers(0), total, graph.integers(1))
    is_later = graph.add("Greater", seen, graph.add("Unsqueeze", positions, graph.integers([1])))
    graph.weights["far"] = np.float32(-1e9)
    bias = graph.add("Mul", graph.add("Cast", is_later, to=TensorProto.FLOAT), "far")
    tokens = graph.add("Gather", graph.weight("token table", VOCABULARY, WIDTH), "input_ids")
    x = graph.add("Add", tokens, graph.add("Gather", graph.weight("position table", CONTEXT, WIDTH), positions))
    if has_encoder and not has_past:
        inputs.append(_declared("encoder_hidden_states", ["batch", "encoded", WIDTH]))
    for layer in range(LAYERS):
        presents = [f"present.{layer}{own}.{kind}" for kind in KINDS]
        for kind, present in zip(KINDS, presents, strict=True):
            new = graph.heads(graph.linear(x, f"{layer} {kind}"), x, output=None if has_past else present)
            if has_past:
                inputs.append(_cached(f"past_key_values.{layer}{own}.{kind}", "past"))
                graph.add("Concat", inputs[-1].name, new, axis=2, output=present)
            outputs.append(_cached(present, "past + tokens"))
        x = graph.norm(x, graph.attend(x, f"{layer} query", *presents, bias))
        if has_encoder:
            crossed = [f"{'past_key_values' if has_past else 'present'}.{layer}.encoder.{kind}" for kind in KINDS]
            for kind, name in zip(KINDS, crossed, strict=True):
                if not has_past:
                    graph.heads(graph.linear("encoder_hidden_states", f"{layer} cross {kind}"), x, output=name)
                (inputs if has_past else outputs).append(_cached(name, "encoded"))
            x = graph.norm(x, graph.attend(x, f"{layer} cross query", *crossed))
    graph.linear(x, "head", VOCABULARY, output="logits")
    return graph, inputs, outputs


def _merged(has_encoder):
    first, first_inputs, outputs = _concatenating(has_past=False, has_encoder=has_encoder, prefix="first ")
    later, later_inputs, _ = _concatenating(has_past=True, has_encoder=has_encoder, prefix="later ")
    for value in outputs:
        if ".encoder." in value.name:
            empty = numpy_helper.from_array(np.zeros((0, HEADS, 1, SIZE), np.float32))
            later.add("Constant", value=empty, output=value.name)
    whole = _Graph()
    whole.weights = first.weights | later.weights
    branches = {
        "else_branch": helper.make_graph(first.nodes, "first", [], outputs),
        "then_branch": helper.make_graph(later.nodes, "later", [], outputs),
    }
    whole.nodes.append(node("If", ["use_cache_branch"], [value.name for value in outputs], **branches))
    inputs = {value.name: value for value in (*first_inputs, *later_inputs)}
    return whole.model([*inputs.values(), _declared("use_cache_branch", [1], TensorProto.BOOL)], outputs)


def _grouped_query():
    """As genai's builder has it: the mask gives the lengths, and the size of a head is only in the config."""
    graph = _Graph()
    inputs = [
        _declared(name, ["batch", length], TensorProto.INT64)
        for name, length in (("input_ids", "tokens"), ("attention_mask", "total"), ("position_ids", "tokens"))
    ]
    outputs = [_declared("logits", ["batch", "tokens", VOCABULARY])]
    last = graph.add("Sub", graph.add("ReduceSum", "attention_mask", graph.integers([1])), graph.integers([1]))
    total = graph.add("Gather", graph.add("Shape", "attention_mask"), graph.integers(1))
    lengths = [graph.add("Cast", length, to=TensorProto.INT32) for length in (last, total)]
    tokens = graph.add("Gather", graph.weight("token table", VOCABULARY, WIDTH), "input_ids")
    x = graph.add("Add", tokens, graph.add("Gather", graph.weight("position table", CONTEXT, WIDTH), "position_ids"))
    for layer in range(LAYERS):
        projected = [graph.linear(x, f"{layer} {kind}") for kind in ("query", *KINDS)]
        pasts, presents = ([f"{side}.{layer}.{kind}" for kind in KINDS] for side in ("past_key_values", "present"))
        settings = {"domain": "com.microsoft", "num_heads": HEADS, "kv_num_heads": HEADS}
        given, made = [*projected, *pasts, *lengths], [f"mixed {layer}", *presents]
        graph.nodes.append(node("GroupQueryAttention", given, made, **settings))
        inputs += [_declared(name, ["batch", HEADS, "past", "kv_cache_dim"]) for name in pasts]
        outputs += [_declared(name, ["batch", HEADS, "total", "kv_cache_dim"]) for name in presents]
        x = graph.norm(x, made[0])
    graph.linear(x, "head", VOCABULARY, output="logits")
    return graph.model(inputs, outputs)


def _encoder():
    graph = _Graph()
    tokens = graph.add("Gather", graph.weight("encoder table", VOCABULARY, WIDTH), "input_ids")
    graph.linear(tokens, "encoder", output="last_hidden_state")
    inputs = [_declared("input_ids", ["batch", "encoded"], TensorProto.INT64)]
    return graph.model(inputs, [_declared("last_hidden_state", ["batch", "encoded", WIDTH])])


def _plain(**kind):
    graph, inputs, outputs = _concatenating(**kind)
    return graph.model(inputs, outputs)


LAYOUTS = {
    "decoder": lambda: {"model": _plain(has_past=True, has_encoder=False)},
    "merged decoder": lambda: {"decoder_model_merged": _merged(has_encoder=False)},
    "genai": lambda: {"model": _grouped_query()},
    "merged": lambda: {"encoder_model": _encoder(), "decoder_model_merged": _merged(has_encoder=True)},
    "separate": lambda: {
        "encoder_model": _encoder(),
        "decoder_model": _plain(has_past=False, has_encoder=True),
        "decoder_with_past_model": _plain(has_past=True, has_encoder=True),
    },
    "no past": lambda: {"model": _plain(has_past=False, has_encoder=False)},
}


def export(folder, layout, **generation):
    """Write a model's files, with `generation` as its generation config. By default nothing stops it."""
    folder.mkdir(exist_ok=True)
    for name, model in LAYOUTS[layout]().items():
        onnx.save(model, folder / f"{name}.onnx", save_as_external_data=layout == "genai", location="model.onnx.data")
    if layout == "genai":
        decoder = {"filename": "model.onnx", "head_size": SIZE, "num_key_value_heads": HEADS}
        configs = {"genai_config": {"model": {"context_length": CONTEXT, "decoder": decoder, **generation}}}
    else:
        configs = {
            "config": {"max_position_embeddings": CONTEXT},
            "generation_config": {"decoder_start_token_id": START, **generation},
        }
    for name, config in configs.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    return folder


class PlainDecoder:
    """Decodes an export as its own tools do: whole prompts, the first turn's decoder, and onnxruntime by itself."""

    def __init__(self, folder, *, head_size=SIZE, threads=1):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, threads

        def session(*names):
            path = next((folder / f"{name}.onnx" for name in names if (folder / f"{name}.onnx").exists()), None)
            return path and onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

        self.encoder = session("encoder_model")
        self.first = session("decoder_model_merged", "decoder_model", "model")
        self.later = self.first
        if not (folder / "decoder_model_merged.onnx").exists():
            self.later = session("decoder_with_past_model") or self.first
        self.head_size = head_size

    def greedy(self, prompt, count, encoder_inputs=None, *, stop=(), suppressed=(), suppressed_first=()):
        known, tokens, new = {}, [], list(prompt)
        if self.encoder:
            known["encoder_hidden_states"] = self.encoder.run(["last_hidden_state"], encoder_inputs)[0]
            known["encoder_attention_mask"] = encoder_inputs.get("attention_mask")
        for given in self.first.get_inputs():
            if given.name.startswith("past_key_values"):
                size = given.shape[3] if isinstance(given.shape[3], int) else self.head_size
                known[given.name] = np.zeros((1, given.shape[1], 0, size), np.float32)
        while len(tokens) < count:
            session, total = self.later if tokens else self.first, len(prompt) + len(tokens)
            positions = np.arange(total - len(new), total)
            known |= {"input_ids": np.array([new]), "attention_mask": np.ones((1, total), np.int64)}
            known |= {"position_ids": positions[None], "cache_position": positions}
            known["use_cache_branch"] = np.array([bool(tokens)])
            results = session.run(None, {given.name: known[given.name] for given in session.get_inputs()})
            made = dict(zip((output.name for output in session.get_outputs()), results, strict=True))
            for name, tensor in made.items():
                if name.startswith("present") and not (tokens and ".encoder." in name):
                    known[name.replace("present", "past_key_values")] = tensor
            scores = made["logits"][0, -1]
            scores[[*suppressed, *(() if tokens else suppressed_first)]] = -np.inf
            new = [int(scores.argmax())]
            if new[0] in stop:
                break
            tokens += new
        return tokens
