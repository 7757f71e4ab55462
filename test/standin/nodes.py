"""Route torch's layers on "sim" to the operators that CUDA or MPS picks, so that autograd makes their real nodes.

Only the kernels are stand-ins. Torch itself picks fused dropout and the fused LSTM and GRU cells, on any device but
the CPU.
"""

from contextlib import contextmanager
from functools import partial

import torch

from test.standin.backend import install

aten = torch.ops.aten


@contextmanager
def registered(kernels, routes):
    """Kernels run below autograd. Routes run above it, and choose among operators."""
    install()
    with torch.library._scoped_library("aten", "IMPL") as library:
        for key, functions in ("PrivateUse1", kernels), ("AutogradPrivateUse1", routes):
            for name, function in functions.items():
                library.impl(name, function, key)
        yield


def by_autograd(function, inputs, cotangents):
    """Differentiate inside a kernel, where autograd's dispatch keys are switched off."""
    included, none = torch._C._dispatch_tls_local_include_set(), torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    with (
        torch._C._ForceDispatchKeyGuard(included, none),
        # Excluding no key switches autocast on.
        torch.autocast("cpu", enabled=False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
        outputs, seeds = zip(*((y, seed) for y, seed in zip(function(*leaves), cotangents) if seed is not None))
        found = iter(torch.autograd.grad(outputs, [x for x in leaves if x is not None], seeds, materialize_grads=True))
    return tuple(None if x is None else next(found) for x in leaves)


def biased(x, bias):
    return x if bias is None else x + bias


def lstm_cell(from_input, from_state, memory, input_bias=None, state_bias=None):
    i, f, g, o = (biased(from_input, input_bias) + biased(from_state, state_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    memory = f * memory + i * g
    return o * memory.tanh(), memory, torch.cat([i, f, g, o], 1)


def lstm_cell_backward(dh, dc, before, after, workspace, has_bias):
    (i, f, g, o), t = workspace.chunk(4, 1), after.tanh()
    dh, dc = (torch.zeros_like(after) if d is None else d for d in (dh, dc))
    dc = dc + dh * o * (1 - t * t)
    gates = torch.cat([dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g * g), dh * t * o * (1 - o)], 1)
    return gates, dc * f, gates.sum(0) if has_bias else None


def gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    input_r, input_z, input_n = biased(from_input, input_bias).chunk(3, 1)
    state_r, state_z, state_n = biased(from_state, state_bias).chunk(3, 1)
    r, z = (input_r + state_r).sigmoid(), (input_z + state_z).sigmoid()
    n = (input_n + r * state_n).tanh()
    return n + z * (state - n), torch.cat([r, z, n, state, state_n], 1)


def gru_cell_backward(dh, workspace, has_bias):
    r, z, n, state, state_n = workspace.chunk(5, 1)
    dn, dz = dh * (1 - z) * (1 - n * n), dh * (state - n) * z * (1 - z)
    dr = dn * state_n * r * (1 - r)
    gates = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    return *gates, dh * z, *(part.sum(0) if has_bias else None for part in gates)


def batch_norm(x, weight, bias, mean, variance, training, momentum, eps, cudnn_enabled):
    suits_cudnn = torch.backends.cudnn.enabled and weight is not None and bias is not None and x.ndim > 2
    operator = aten.cudnn_batch_norm if suits_cudnn else aten.native_batch_norm
    return operator(x.contiguous(), weight, bias, mean, variance, training, momentum, eps)[0]


def cudnn_batch_norm(x, *others):
    return *aten.native_batch_norm(x, *others), x.new_empty(0, dtype=torch.uint8)


def cudnn_batch_norm_backward(x, cotangent, weight, *others):
    *statistics, eps, _reserve = others
    return aten.native_batch_norm_backward(cotangent, x, weight, *statistics, True, eps, [True] * 3)


def rms_norm(x, shape, weight, eps):
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    scale = (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * scale if weight is None else x * scale * weight, scale


def rms_norm_backward(cotangent, x, shape, scale, weight, wanted):
    unit, inner = x * scale, cotangent if weight is None else cotangent * weight
    dx = scale * (inner - unit * (inner * unit).mean(list(range(-len(shape), 0)), keepdim=True))
    return dx if wanted[0] else None, (cotangent * unit).sum_to_size(shape) if wanted[1] else None


def attention(q, k, v, mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, -torch.inf)
    if enable_gqa and q.ndim == 4 and q.itemsize == 2:  # CUDA has fused kernels for groups in half precision.
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
        enable_gqa = False
    if q.ndim != 4 or dropout_p or enable_gqa or not torch.backends.cuda.mem_efficient_sdp_enabled():
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, mask, dropout_p, is_causal, **options)[0]
    mask = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    return aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, 0.0, is_causal, scale=scale)[0]


def efficient_attention(q, k, v, bias, log_sum=True, dropout_p=0.0, is_causal=False, *, scale=None):
    output = aten._scaled_dot_product_attention_math(q, k, v, bias, 0.0, is_causal, scale=scale)[0]
    return output, q.new_zeros(q.shape[:3]), q.new_zeros(()), q.new_zeros(())


def efficient_attention_backward(
    cotangent, q, k, v, bias, output, log_sum, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None
):
    return by_autograd(partial(efficient_attention, is_causal=is_causal, scale=scale), (q, k, v, bias), [cotangent])


def recurrent(operator, x, sizes, state, weights, has_biases, layers, p, training, both_ways, batch_first=False):
    """`sizes` are those of a packed sequence's steps, or None."""
    if not torch.backends.cudnn.enabled:
        rest = state, weights, has_biases, layers, p, training, both_ways
        return (
            operator.input.decompose(x, *rest, batch_first)
            if sizes is None
            else operator.data.decompose(x, sizes, *rest)
        )
    h, c = (state, None) if operator is aten.gru else state
    options = 2, h.shape[2], 0, layers, batch_first, p, training, both_ways, [] if sizes is None else sizes.tolist()
    return aten._cudnn_rnn(x, weights, len(weights) // len(h), None, h, c, *options, None)[: 2 if c is None else 3]


def unrolled(each, options, x, h, c, *weights):
    """Run an LSTM or a GRU on the host. `each` counts the weights of one layer and direction."""
    _mode, _size, _projection, layers, batch_first, _p, _training, both_ways, sizes = options[:9]
    operator, state = (aten.gru, h.cpu()) if c is None else (aten.lstm, [h.cpu(), c.cpu()])
    rest = state, [weight.cpu() for weight in weights], each >= 4, layers, 0.0, True, both_ways
    if sizes:
        found = operator.data(x.cpu(), torch.tensor(sizes, device="cpu"), *rest)
    else:
        found = operator.input(x.cpu(), *rest, batch_first)
    return [part.to(x.device) for part in found]


def cudnn_rnn(x, weights, each, buffer, h, c, *options):
    found = unrolled(each, options, x, h, c, *weights)
    return *found, *(x.new_empty(0) for _ in range(5 - len(found)))


def cudnn_rnn_backward(x, weights, each, buffer, h, c, y, dy, dh, dc, *options):
    if not options[6]:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    found = by_autograd(partial(unrolled, each, options), (x, h, c, *weights), (dy, dh, dc))
    return *found[:3], list(found[3:])


def linear_backward(x, cotangent, weight, wanted):
    rows = cotangent.reshape(-1, cotangent.shape[-1])
    dx = cotangent @ weight if wanted[0] else None
    return dx, rows.T @ x.reshape(-1, x.shape[-1]), rows.sum(0) if wanted[2] else None


def widened(product, *arguments, **options):
    """CUDA's products with `out_dtype`."""
    *operands, dtype = arguments
    assert {operand.dtype for operand in operands[-2:]} in ({torch.float16}, {torch.bfloat16})
    return product(*(operand.to(dtype) for operand in operands), **options)


def like_cuda():
    """Return a context in which "sim" makes CUDA's nodes: fused cells, RMS norm and attention, and cuDNN's."""
    kernels = {
        "_thnn_fused_lstm_cell": lstm_cell,
        "mm.dtype": partial(widened, torch.mm),
        "addmm.dtype_out": partial(widened, torch.addmm),
        "bmm.dtype": partial(widened, torch.bmm),
        "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
        "_thnn_fused_gru_cell": gru_cell,
        "_thnn_fused_gru_cell_backward": gru_cell_backward,
        "cudnn_batch_norm": cudnn_batch_norm,
        "cudnn_batch_norm_backward": cudnn_batch_norm_backward,
        "_fused_rms_norm": rms_norm,
        "_fused_rms_norm_backward": rms_norm_backward,
        "_scaled_dot_product_efficient_attention": efficient_attention,
        "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
        "_cudnn_rnn": cudnn_rnn,
        "_cudnn_rnn_backward": cudnn_rnn_backward,
    }
    routes = {
        "batch_norm": batch_norm,
        "instance_norm": lambda *arguments: aten.instance_norm.default.decompose(*arguments[:-1], False),
        "scaled_dot_product_attention": attention,
        "lstm.input": lambda x, *rest: recurrent(aten.lstm, x, None, *rest),
        "gru.input": lambda x, *rest: recurrent(aten.gru, x, None, *rest),
        "lstm.data": partial(recurrent, aten.lstm),
        "gru.data": partial(recurrent, aten.gru),
    }
    return registered(kernels, routes)


def like_mps():
    """Return a context in which `linear` is one kernel, as on MPS: autograd then records no matrix product."""
    kernels = {"linear": lambda x, weight, bias=None: biased(x @ weight.T, bias), "linear_backward": linear_backward}
    return registered(kernels, {})
