"""torch's autograd as the judge of gradients: on transformers' models for weights, and on a replayed plan for hooks."""

import numpy as np
import torch
import torch.nn.functional as F

from nextoken.checkpoint import open_checkpoint
from nextoken.graph import ops, rope
from nextoken.probes.weight_view import views

ACTIVATIONS = {
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def worst_error(got, wanted):
    """(error, name) of the gradient that is furthest off, relative to its own largest entry.

    Some are zero but for rounding, such as a key's bias, which the softmax undoes. Those are held to the others' scale.
    """
    floor = 1e-3 * max(np.abs(value).max() for value in wanted.values())
    assert list(got) == list(wanted)
    assert [value.shape for value in got.values()] == [value.shape for value in wanted.values()]
    errors = {name: np.abs(got[name] - value).max() / max(np.abs(value).max(), floor) for name, value in wanted.items()}
    return max((np.nan_to_num(error, nan=np.inf), name) for name, error in errors.items())


def weight_gradients(original, texts, source, folder):
    """The mean loss and its gradients. They are saved as a checkpoint, so that they get the weights' own names."""
    tensors = [tensor.requires_grad_() for tensor in original.state_dict(keep_vars=True).values()]  # buffers too
    for module in original.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # or torch would hide that row's gradient
    logits = torch.cat([original(torch.tensor([ids]), use_cache=False).logits[0, :-1] for ids in texts])
    loss = F.cross_entropy(logits, torch.tensor([id for ids in texts for id in ids[1:]]))
    loss.backward()
    for tensor in tensors:
        tensor.data = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    original.float().save_pretrained(folder)
    source.tokenizer.inner.save(str(folder / "tokenizer.json"))
    saved = open_checkpoint(folder)
    stored = saved.weights.tensors
    return loss.item(), {name: view.arranged(stored[view.stored].floats()) / view.factor for name, view in views(saved)}


def hook_gradients(model, ids, token, other, names, patches=None):
    """The last logits, and the metric's gradient at each of `names`, in float64."""
    editor, patches = model.engine.editor, model.request(ids, patches=patches).patches
    unfused = {name for name in names if name not in model.checkpoint.plan.named}
    plan = editor.prepare(editor.edits(tuple(names), patches), frozenset({*patches, *unfused}))
    values = {}
    for op in plan.ops:
        values[op.name] = _evaluate(op, [values[name] for name in op.inputs], model, ids, patches).clone()
    logits = values[plan.output][-1]
    metric = logits.log_softmax(0)[token] if other is None else logits[token] - logits[other]
    found = torch.autograd.grad(metric, [values[name] for name in names], materialize_grads=True)
    return logits.detach().numpy(), {name: gradient.numpy() for name, gradient in zip(names, found, strict=True)}


def _evaluate(op, inputs, model, ids, patches):
    """One forward operation. Nothing here knows a derivative."""
    x, positions = inputs[0] if inputs else None, np.arange(len(ids))

    def weight(name):
        return torch.tensor(model.checkpoint.weights.tensors[name].floats()).double() if name else 0

    def centred(norm):
        return x - x.mean(-1, keepdim=True) if norm.centre else x

    def shared(rows):
        return rows.repeat_interleave(op.attention.heads // op.attention.kv_heads, 1)

    def scores(q, keys):
        distance = torch.tensor(positions[:, None] - positions)
        hidden = (distance < 0) | (distance >= (op.attention.window or len(ids)))
        products, cap = torch.einsum("thw,shw->hts", q, shared(keys)) * op.attention.scale, op.attention.score_cap
        return (cap * (products / cap).tanh() if cap else products).masked_fill(hidden, -torch.inf)

    def mix(pattern, values):
        return torch.einsum("hts,shw->thw", pattern, shared(values))

    def terms(shape):
        found = (
            patches[op.target].terms(shape, positions) if op.target in patches else (np.ones(shape), np.zeros(shape))
        )
        return [torch.tensor(term).double() for term in found]

    match op:
        case ops.Embed():
            return weight(op.table)[ids if op.by == "id" else positions].reshape(-1, *op.shape).requires_grad_()
        case ops.NormScale(norm=norm):
            variance = centred(norm).square().mean(-1, keepdim=True)
            return variance.sqrt() + norm.epsilon if norm.epsilon_outside else (variance + norm.epsilon).sqrt()
        case ops.Normalise():
            return centred(op.norm) / inputs[1]
        case ops.Affine():
            return x * (op.offset + weight(op.gain)) + weight(op.bias)
        case ops.Linear():
            return (x.flatten(1) @ weight(op.weight).T + weight(op.bias)).reshape(-1, *op.shape)
        case ops.Rotate():
            cos, sin = (torch.tensor(table)[:, None] for table in rope.angles(op.rotary, positions))
            a, b, rest = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)
        case ops.Activate():
            return ACTIVATIONS[op.function](x)
        case ops.Add():
            return x + inputs[1]
        case ops.Multiply() | ops.Mask():
            return x * inputs[1]
        case ops.Scale():
            return x * op.factor
        case ops.Alias():
            return x.reshape(-1, *op.shape)
        case ops.Slice():
            return x[:, op.index]
        case ops.KvWrite() | ops.Pick():
            return x
        case ops.Attend():
            return mix(scores(x, inputs[1]).softmax(-1), inputs[2])
        case ops.Scores():
            return scores(*inputs)
        case ops.Softmax():
            return x.softmax(-1)
        case ops.Mix():
            return mix(*inputs)
        case ops.HeadResults():
            return torch.einsum("thw,dhw->thd", x, weight(op.weight).reshape(-1, *x.shape[1:]))
        case ops.SumHeads():
            return x.sum(1) + weight(op.bias)
        case ops.Repeat():
            return x[:, : op.shape[0]] if x.ndim == 3 else x[:, None].expand(-1, *op.shape)
        case ops.HeadLinear():
            y = torch.einsum("thd,hwd->thw", x, weight(op.weight).reshape(*op.shape, -1))
            return (y.flatten(1) + weight(op.bias)).reshape(y.shape)
        case ops.Given():
            return terms((len(ids), *op.shape))[op.term == "add"]
        case ops.Patch():
            rows = x.swapaxes(0, int(op.is_grid))
            keep, add = terms(rows.shape)
            return (rows.masked_fill(keep == 0, 0) + add).swapaxes(0, int(op.is_grid))
    raise NotImplementedError(type(op).__name__)
