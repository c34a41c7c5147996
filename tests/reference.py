"""The layer family in stock PyTorch, written from Transformer Engine's documented behaviour."""

import seeds
import torch
import torch.nn.functional as F
from oracle import relative_error

ACTIVATIONS = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_exact": F.gelu,
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "sigmoid": torch.sigmoid,
}
GATED = dict(
    zip(
        ("geglu", "geglu_exact", "qgeglu", "swiglu", "reglu", "sreglu", "glu"),
        ACTIVATIONS,
        strict=True,
    )
)


def activate(x, name):
    if name not in GATED:
        return ACTIVATIONS[name](x)
    gate, value = x.chunk(2, -1)
    return ACTIVATIONS[GATED[name]](gate) * value


def norm(x, weight, bias, kind="LayerNorm", zero_centered=False, eps=1e-5):
    gain = weight + 1 if zero_centered else weight
    return (
        F.rms_norm(x, gain.shape, gain, eps)
        if kind == "RMSNorm"
        else F.layer_norm(x, gain.shape, gain, bias, eps)
    )


def under(parameters, prefix):
    return {
        name.removeprefix(prefix): value
        for name, value in parameters.items()
        if name.startswith(prefix)
    }


def leading_norm(x, p, options):
    kind, zero_centered = options.get("normalization"), options.get("zero_centered_gamma")
    return norm(x, p["layer_norm_weight"], p.get("layer_norm_bias"), kind, zero_centered)


def mlp(x, p, options):
    normed = leading_norm(x, p, options)
    hidden = activate(
        F.linear(normed, p["fc1_weight"], p.get("fc1_bias")), options.get("activation", "gelu")
    )
    return F.linear(hidden, p["fc2_weight"], p.get("fc2_bias")), normed


def rotate(x, angles, interleaved):
    """`x` is [batch, seq, heads, width], and `angles` [seq, 1, 1, dim]."""
    angles = angles[: x.shape[1]].transpose(0, 1).double()
    part, rest = x[..., : angles.shape[-1]], x[..., angles.shape[-1] :]
    if interleaved:
        quarter_turn = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    else:
        quarter_turn = torch.cat([-part.chunk(2, -1)[1], part.chunk(2, -1)[0]], -1)
    return torch.cat(
        [part * angles.cos().to(x.dtype) + quarter_turn * angles.sin().to(x.dtype), rest], -1
    )


def attend(
    q,
    k,
    v,
    window=(-1, -1),
    bottom_right=False,
    excluded=None,
    bias=0,
    slopes=None,
    scale=None,
    sinks=None,
    dropout=1,
):
    """[batch, seq, heads, width] with no padding. `dropout` multiplies the weights."""
    k, v = (t.repeat_interleave(q.shape[2] // k.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (scale or q.shape[-1] ** -0.5) + bias
    queries, keys = scores.shape[-2:]
    faced = torch.arange(queries, device=q.device) + (keys - queries if bottom_right else 0)
    ahead = torch.arange(keys, device=q.device) - faced[:, None]
    allowed = ((-ahead <= window[0]) | (window[0] < 0)) & ((ahead <= window[1]) | (window[1] < 0))
    allowed = allowed if excluded is None else allowed & ~excluded
    if slopes is not None:
        scores = scores - (slopes[:, None, None] * ahead.abs()).to(q.dtype)
    if q.element_size() == 2:
        # What stock PyTorch runs in a 16-bit dtype, and so the measure of its error.
        heads = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), allowed)
        return heads.transpose(1, 2).flatten(2)
    scores = scores.masked_fill(~allowed, torch.finfo(q.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1)[..., :keys] * allowed * dropout
    return torch.einsum("bhqk,bkhd->bqhd", weights, v).flatten(2)


def project(x, p, names, heads, width, options):
    """Applies one projection module, and splits it into [batch, seq, heads, width] for each
    name."""
    if "weight" not in p:
        return [
            F.linear(x, p[f"{n}_weight"], p.get(f"{n}_bias")).unflatten(-1, (-1, width))
            for n in names
        ]
    out = F.linear(x, p["weight"], p.get("bias")).unflatten(-1, (-1, width))
    owners = [index for index, count in enumerate(heads) for _ in range(count)]
    if options.get("qkv_weight_interleaved", True) and len(names) > 1:
        owners = [
            index for index, count in enumerate(heads) for _ in range(count // heads[-1])
        ] * heads[-1]
    return [
        out[:, :, [h for h, owner in enumerate(owners) if owner == index]]
        for index in range(len(names))
    ]


def multihead(x, p, options, source=None, angles=None, **attention):
    heads, width = (
        options["num_attention_heads"],
        options.get("kv_channels") or x.shape[-1] // options["num_attention_heads"],
    )
    groups = options.get("num_gqa_groups") or heads
    first = next(
        filter(
            None,
            (under(p, f"{n}.") for n in ("layernorm_qkv", "qkv", "layernorm_query", "query_layer")),
        )
    )
    normed = leading_norm(x, first, options) if "layer_norm_weight" in first else x
    if source is None:
        q, k, v = project(
            normed, first, ("query", "key", "value"), (heads, groups, groups), width, options
        )
    else:
        (q,) = project(normed, first, ("query",), (heads,), width, options)
        k, v = project(
            source, under(p, "key_value."), ("key", "value"), (groups, groups), width, options
        )

    def head_norm(t, name):
        kind = options.get("qk_norm_type")
        if kind == "L2Normalization":
            return t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return norm(t, p[f"{name}.weight"], p.get(f"{name}.bias"), kind, eps=1e-6) if kind else t

    def turn(t, _):
        return t if angles is None else rotate(t, angles, options.get("rotary_pos_interleaved"))

    for step in (head_norm, turn) if options.get("qk_norm_before_rope") else (turn, head_norm):
        q, k = step(q, "q_norm"), step(k, "k_norm")
    return F.linear(attend(q, k, v, **attention), p["proj.weight"], p.get("proj.bias")), normed


def transformer(x, p, options, source=None, angles=None):
    post = options.get("apply_residual_connection_post_layernorm")
    causal = "causal" in options.get("self_attn_mask_type", "causal")
    window = options.get("window_size", (-1, 0 if causal else -1))
    branch, normed = multihead(
        x, under(p, "self_attention."), options, angles=angles, window=window
    )
    if options.get("parallel_attention_mlp"):
        return x + branch + mlp(x, under(p, "layernorm_mlp."), options)[0]
    x = branch + (normed if post else x)
    if source is not None:
        branch, normed = multihead(x, under(p, "inter_attention."), options, source, angles)
        x = branch + (normed if post else x)
    branch, normed = mlp(x, under(p, "layernorm_mlp."), options)
    x = branch + (normed if post else x)
    if not options.get("output_layernorm"):
        return x
    return norm(
        x,
        p["layernorm.weight"],
        p.get("layernorm.bias"),
        options.get("normalization"),
        options.get("zero_centered_gamma"),
    )


def randomise(module):
    """Gains of one and biases of zero would hide mistakes."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.3)
            else:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
    return module


def results_of(function, inputs, parameters):
    """The outputs, and every gradient of a fixed random projection of them."""
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    generator = seeds.cpu_generator(1)
    grads = [
        torch.randn(o.shape, generator=generator, device="cpu").bfloat16().to(o) for o in outputs
    ]
    leaves = [*inputs, *(parameter for parameter in parameters if parameter.requires_grad)]
    return outputs, torch.autograd.grad(outputs, leaves, grads)


def assert_matches_stock(module, stock, inputs, call=None):
    """`stock(parameters, *inputs)` in float64 is the truth. FP32 must agree to 1e-5, and a 16-bit
    dtype must err by at most 1.5 times what stock PyTorch does in it."""
    dtype = inputs[0].dtype

    def stock_results(precision):
        p = {
            n: v.detach().to(precision).requires_grad_(v.requires_grad)
            for n, v in module.named_parameters()
        }
        return results_of(lambda *x: stock(p, *x), [x.to(precision) for x in inputs], p.values())

    exact, ours = (
        stock_results(torch.float64),
        results_of(call or module, inputs, module.parameters()),
    )
    theirs = exact if dtype == torch.float32 else stock_results(dtype)
    for kind in range(2):
        largest = max(tensor.norm() for tensor in exact[kind])
        stock_errors = [
            relative_error(a, b)
            for a, b in zip(theirs[kind], exact[kind], strict=True)
            if b.norm() > 1e-9 * largest
        ]
        for index, (mine, other, truth) in enumerate(
            zip(ours[kind], theirs[kind], exact[kind], strict=True)
        ):
            assert (mine.dtype, mine.shape) == (dtype, truth.shape)
            # A gradient that is zero in theory, such as the key bias's, has no size of its own.
            vanishes = truth.norm() <= 1e-9 * largest
            error = float(
                (mine.double() - truth).norm().detach()
                / (largest if vanishes else truth.norm()).detach()
            )
            stock_error = max(stock_errors) if vanishes else relative_error(other, truth)
            assert error <= (1e-5 if dtype == torch.float32 else 1.5 * stock_error), (
                kind,
                index,
                error,
                stock_error,
            )
