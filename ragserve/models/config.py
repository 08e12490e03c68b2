"""A model's sizes and constants, the same whichever kind of file they were read from."""

from dataclasses import dataclass

from ragserve.kernels.table import Activation, DeltaHeads, Routing, Scores
from ragserve.models.families import Family
from ragserve.models.rotary import Rotary

TABLE, HEAD = "token_embd.weight", "output.weight"
EXPERT_PARTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
_MOST_EXPERTS = 2**17

Shapes = dict[str, tuple[int, ...]]


def _check_sizes(*sizes: int) -> None:
    if any(type(size) is not int or size < 1 for size in sizes):
        raise ValueError("a size is not a whole number above 0")


@dataclass(frozen=True)
class Attention:
    """With `pages_of`, the layer makes no keys or values, and reads those of that earlier layer."""

    scores: Scores
    rotary: Rotary | None
    heads: int
    kv_heads: int
    head_size: int
    pages_of: int | None = None
    values_are_keys: bool = False

    def __post_init__(self) -> None:
        _check_sizes(self.heads, self.kv_heads, self.head_size)
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} KV heads")
        if rotary := self.rotary:
            if rotary.size % 2 or not 0 < rotary.size <= self.head_size or not rotary.base > 0:
                raise ValueError("its rotary embedding does not fit its heads")
            if not {len(rotary.slowdown), len(rotary.long_slowdown)} <= {1, rotary.size // 2}:
                raise ValueError("its rotary factors do not fit its heads")

    def shapes(self, hidden: int, family: Family) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes: Shapes = {
            "attn_q": (2 * queries if family.gates_attention else queries, hidden),
            "attn_qkv": (queries + 2 * keys, hidden),
            "attn_q_norm": (self.head_size if family.norms_each_head else queries,),
            "attn_sinks": (self.heads,),
            "attn_output": (hidden, queries),
        }
        if self.pages_of is None:
            shapes |= {"attn_k": (keys, hidden), "attn_k_norm": (self.head_size if family.norms_each_head else keys,)}
            shapes |= {} if self.values_are_keys else {"attn_v": (keys, hidden)}
        return shapes


@dataclass(frozen=True)
class ShortConvolution:
    taps: int

    def __post_init__(self) -> None:
        _check_sizes(self.taps - 1)

    def shapes(self, hidden: int, family: Family) -> Shapes:
        return {
            "shortconv.in_proj": (3 * hidden, hidden),
            "shortconv.conv": (hidden, self.taps),
            "shortconv.out_proj": (hidden, hidden),
        }


@dataclass(frozen=True)
class DeltaNet:
    """With `log_decays`, the file holds the logarithm of how fast each head forgets, and not its negative."""

    taps: int
    heads: DeltaHeads
    log_decays: bool

    def __post_init__(self) -> None:
        heads = self.heads
        _check_sizes(self.taps - 1, heads.key_heads, heads.value_heads, heads.key_size, heads.value_size)
        if heads.value_heads % heads.key_heads:
            raise ValueError(f"{heads.value_heads} value heads cannot share {heads.key_heads} key heads")

    def shapes(self, hidden: int, family: Family) -> Shapes:
        channels, values, count = sum(self.heads.widths), self.heads.widths[2], self.heads.value_heads
        return {
            "ssm_qkv": (channels, hidden),
            "ssm_gate": (values, hidden),
            "ssm_beta": (count, hidden),
            "ssm_alpha": (count, hidden),
            "ssm_conv1d": (channels, self.taps),
            "ssm_a": (count,),
            "ssm_dt": (count,),
            "ssm_norm": (self.heads.value_size,),
            "ssm_out": (hidden, values),
        }


@dataclass(frozen=True)
class Experts:
    count: int
    size: int
    routing: Routing

    def __post_init__(self) -> None:
        _check_sizes(self.count, self.size, self.routing.used, self.count - self.routing.used + 1)

    def shapes(self, hidden: int) -> Shapes:
        """Of one expert's matrices."""
        return dict(zip(EXPERT_PARTS, [(self.size, hidden)] * 2 + [(hidden, self.size)], strict=True))


@dataclass(frozen=True)
class Layer:
    """Beside `experts`, a feed-forward of its own is the shared expert. A size of 0 means that it has none."""

    mixer: Attention | ShortConvolution | DeltaNet
    feed_forward_size: int
    experts: Experts | None = None

    def __post_init__(self) -> None:
        _check_sizes(self.feed_forward_size + bool(self.experts))


@dataclass(frozen=True)
class ModelConfig:
    """With a `layer_input_size`, each layer also has an embedding of its own for each token.

    It never writes `suppressed_tokens`, such as the markers of pictures and sounds.
    """

    family: Family
    layers: tuple[Layer, ...]
    vocabulary: int
    hidden_size: int
    max_positions: int
    activation: Activation
    norm_epsilon: float
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_softcap: float | None = None
    layer_input_size: int = 0
    suppressed_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        _check_sizes(self.vocabulary, self.hidden_size, self.max_positions, self.layer_input_size + 1)
        if not all(type(token) is int and 0 <= token < self.vocabulary for token in self.suppressed_tokens):
            raise ValueError("it suppresses a token that it lacks")
        if not self.attention:
            raise ValueError("none of its layers has attention")
        if (count := sum(layer.experts.count for layer in self.layers if layer.experts)) > _MOST_EXPERTS:
            raise ValueError(f"it has {count} experts")

    @property
    def attention(self) -> dict[int, Attention]:
        return {number: layer.mixer for number, layer in enumerate(self.layers) if isinstance(layer.mixer, Attention)}

    @property
    def rotaries(self) -> dict[int, tuple[Rotary, int]]:
        """How each layer that rotates does so, and the size of its heads. Layers that are alike share a table."""
        return {number: (own.rotary, own.head_size) for number, own in self.attention.items() if own.rotary}

    @property
    def experts(self) -> dict[int, Experts]:
        return {number: layer.experts for number, layer in enumerate(self.layers) if layer.experts}

    def layer_shapes(self, layer: Layer) -> Shapes:
        """The parts that both the family and this kind of layer have. A bias has the first size of its weight."""
        hidden, wide, family = self.hidden_size, layer.feed_forward_size, self.family
        shapes = layer.mixer.shapes(hidden, family)
        shapes |= dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (hidden,))
        shapes["layer_output_scale"] = (1,)
        if wide:
            fused = family.gated and "ffn_gate" not in family.parts
            shapes |= {"ffn_gate": (wide, hidden), "ffn_up": ((1 + fused) * wide, hidden), "ffn_down": (hidden, wide)}
        if layer.experts:
            count = layer.experts.count
            shapes |= {"ffn_gate_inp": (count, hidden), "exp_probs_b": (count,), "expert_scales": (count,)}
            around = ("ffn_gate_inp_shexp", "router_norm", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
            shapes |= dict.fromkeys(around, (hidden,))
        if size := self.layer_input_size:
            shapes |= {"inp_gate": (size, hidden), "proj": (hidden, size), "post_norm": (hidden,)}
        return {part: shapes[part] for part in family.parts if part in shapes}

    def parts(self) -> Shapes:
        """The shape of the weight of every part but the experts."""
        hidden, inputs = self.hidden_size, len(self.layers) * self.layer_input_size
        shapes = {
            f"blk.{number}.{part}": shape
            for number, layer in enumerate(self.layers)
            for part, shape in self.layer_shapes(layer).items()
        }
        shapes |= dict.fromkeys(("token_embd", "output"), (self.vocabulary, hidden)) | {"output_norm": (hidden,)}
        if "position_embd" in self.family.parts:
            shapes["position_embd"] = (self.max_positions, hidden)
        if inputs:
            shapes |= {"per_layer_token_embd": (self.vocabulary, inputs), "per_layer_model_proj": (inputs, hidden)}
            shapes["per_layer_proj_norm"] = (self.layer_input_size,)
        return shapes

    def expert_shapes(self) -> Shapes:
        return {
            expert_tensor(number, part, expert): shape
            for number, experts in self.experts.items()
            for part, shape in experts.shapes(self.hidden_size).items()
            for expert in range(experts.count)
        }


def expert_tensor(layer: int, part: str, expert: int) -> str:
    return f"blk.{layer}.{part}.{expert}.weight"
