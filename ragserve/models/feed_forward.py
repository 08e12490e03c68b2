"""What a layer does to each token alone: one feed-forward, routed experts, or both."""

from collections.abc import Callable

from torch import Tensor

from ragserve.kernels.reference import ACTIVATIONS
from ragserve.kernels.table import ExpertBiases, Routes
from ragserve.models.config import EXPERT_PARTS, Layer
from ragserve.models.parts import Parts

FeedExperts = Callable[[Tensor, ExpertBiases, Routes], Tensor]
"""The output of each routed pair, from one layer's experts."""


def feed_forward(parts: Parts, x: Tensor, normed: Tensor, layer: Layer, feed_experts: FeedExperts) -> Tensor:
    kernels = parts.kernels
    if layer.experts is None:
        return _dense(parts, normed)

    has_own_norms = parts.vector("router_norm") is not None
    [logits] = parts.project(parts.norm("router_norm", x) if has_own_norms else normed, "ffn_gate_inp")
    routes = kernels.route(logits, layer.experts.routing, parts.vector("exp_probs_b"))
    shared = parts.norm("post_ffw_norm_1", _dense(parts, normed)) if layer.feed_forward_size else None
    if shared is not None and (gate := parts.vector("ffn_gate_inp_shexp")) is not None:
        shared *= kernels.sigmoid(kernels.dot(normed, gate))

    inputs = parts.norm("pre_ffw_norm_2", x) if has_own_norms else normed
    biases = [parts.small[name] for part in EXPERT_PARTS if (name := f"{part}.bias") in parts.small]
    outputs = feed_experts(inputs, biases, routes)
    scales = parts.vector("expert_scales")
    weights = routes.weights if scales is None else routes.weights * scales[routes.experts]
    routed = parts.norm("post_ffw_norm_2", kernels.weighted_sum(outputs, weights))
    return routed if shared is None else routed.add_(shared)


def _dense(parts: Parts, x: Tensor) -> Tensor:
    activation = parts.config.activation
    if "ffn_gate" in parts.matrices:
        gates, values = parts.project(x, "ffn_gate", "ffn_up")
        wide = parts.kernels.gate(gates, values, activation)
    elif parts.config.family.gated:
        gates, values = parts.project(x, "ffn_up")[0].chunk(2, -1)
        wide = parts.kernels.gate(gates, values, activation)
    else:
        wide = ACTIVATIONS[activation](parts.project(x, "ffn_up")[0])
    return parts.project(wide, "ffn_down")[0]
