"""Turns the keys of a layer's feed-forward part into its specs. The family has settled their `auto`."""

from MaxText.model.spec import MlpSpec, MoeSpec
from MaxText.pyconfig.sections.model import ExpertKeys, ModelKeys


def mlp_spec(keys: ModelKeys, hidden: int) -> MlpSpec:
    """Returns a dense layer, or the shared experts, of this width."""
    limit = max(keys.mlp_activations_limit, 0.0)
    return MlpSpec(hidden, keys.mlp_activations, fused=keys.fused_mlp, bias=bool(keys.mlp_bias), limit=limit)


def moe_spec(keys: ModelKeys, experts: ExpertKeys, hidden: int) -> MoeSpec:
    """Returns the routed experts, each of this width."""
    grouped = experts.n_routing_groups > 1
    return MoeSpec(
        experts=experts.num_experts,
        top_k=experts.num_experts_per_tok,
        hidden=hidden,
        activations=_expert_activations(keys.mlp_activations),
        limit=max(keys.mlp_activations_limit, 0.0),
        expert_bias=bool(experts.routed_mlp_bias),
        weighs_input=bool(experts.routed_weight_on_input),
        logit_bias=bool(experts.router_logit_bias),
        score=experts.routed_score_func or "softmax",
        normalized=bool(experts.norm_topk_prob),
        scale=experts.routed_scaling_factor,
        groups=experts.n_routing_groups if grouped else 1,
        top_groups=experts.topk_routing_group if grouped else 1,
        biased=experts.routed_bias,
        bias_rate=experts.routed_bias_update_rate,
        capacity_factor=max(experts.capacity_factor, 0),
        random_routing=experts.use_random_routing,
        balance_weight=experts.load_balance_loss_weight,
        kernel="grouped" if experts.sparse_matmul else "dense",
    )


def _expert_activations(activations: tuple[str, ...]) -> tuple[str, ...]:
    """As in MaxText, an expert is gated by the first activation. It follows only these two forms whole."""
    if activations == ("relu2",) or activations[1:] == ("linear_plus_one",):
        return activations
    return activations[0], "linear"
