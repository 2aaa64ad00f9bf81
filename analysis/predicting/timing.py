"""An iteration's time. A stage takes the longer of its device's and its host's, and a 1F1B schedule joins them."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from rankprof.analysis.arrays import Array
from rankprof.analysis.predicting.cases import Cases
from rankprof.analysis.predicting.posterior import Constants, about, between

# The device's speed is left wide open. The rest is relative to it, since accelerators are built in like proportions.
PRIORS = {
    "s_per_flop": about(1 / 100e12, 20),
    "attention": about(1.4, 1.5),  # what a FLOP costs there, beside one of a large product
    "flops_per_memory_byte": about(150, 2.5),
    "loss": about(1, 2),  # factors on the bytes that the loss and the optimizer move
    "optimizer": about(1, 2.5),
    "flops_per_link_byte": about(2000, 3),  # from NVLink to PCIe
    # Through a switch, a rank has the same bandwidth in any group. In a full mesh, it has one link to each peer.
    "mesh": between(-0.2, 1.1),
    "between_nodes": lambda normal: 1 + about(4, 2.5)(normal),
    # Factors on each axis's transfers, for the share that is hidden and for the algorithm.
    "tp": about(0.9, 1.3),
    "cp": about(1, 1.6),
    "ep": about(1.2, 1.6),
    "pp": about(1, 2),
    "dp": between(0.05, 1.2),
    "latency_s": about(20e-6, 2.5),  # of one collective
    "kernel_s": about(4e-6, 2),  # the least that a kernel takes on the device
    "launch_s": about(25e-6, 2.5),  # that the host takes for an operator
    "backward_launches": about(1.3, 1.35),  # beside those of forward
    "tp_launches": about(5, 2),  # a collective with its reshaping, in operators
    "cp_launches": about(5, 2),
    "peer_launches": about(1, 2.5),  # an all-to-all also makes a slice, a send and a receive for each peer
    # The host is not always ahead or always behind, so the longer of the two times is taken as a norm of this order.
    "overlap": lambda normal: 2 + about(4, 2.5)(normal),
    # A pipeline's transfer or a check of the loss makes the host wait, and the device then waits for new work.
    "stall_launches": about(30, 3),  # in each micro-batch, in operators
    "other_s": about(10e-3, 4),  # in each iteration
    "spread": lambda normal: 0.01 + about(0.035, 1.8)(normal),  # what the structure misses, as a share
}
PARTS = ("compute", "communication", "bubble", "launches")
_OPERATORS, _ROUTING_OPERATORS = 30, 30  # in a layer's forward
_TOUCHES = 3  # of a saved byte in a pass: it is written, read, and copied or cast
_BYTES_PER_LOGIT, _BYTES_PER_UPDATE = 40, 40  # about five passes that read and write 4 bytes


class Times(NamedTuple):
    """Seconds in an iteration, by draw and case."""

    whole: Array
    parts: tuple[Array, Array, Array, Array]  # the slowest stage's, by the names in `PARTS`
    # Gives the times working, in the optimizer and on the wire, as a record has them. Only a fit needs those.
    rank_means: Callable[[], list[Array]]


class Timing:
    """Its arrays have a column each for the first stage, one in the middle and the last."""

    def __init__(self, cases: Cases) -> None:
        c, pp, element = cases, cases.pp, cases.element_bytes
        stage = np.concatenate([0 * pp, np.minimum(1, pp - 1), pp - 1], 1)
        is_first, is_last, (own, shard) = stage == 0, stage == pp - 1, c.parameters(stage)
        forwards, has_experts = 1 + c.recomputes, c.experts_per_token > 0
        outer, inner, scores = c.saved_bytes()
        exchanged = element * c.tokens * 2 * (c.query_width + c.kv_width)
        activations = _TOUCHES * (outer + inner + scores + (c.cp > 1) * exchanged) * (forwards + 2)
        per_weight = element * (forwards + 2) + 2 * c.gradient_bytes  # each micro-batch adds to its gradient
        tp_calls = (c.tp > 1) * np.where(c.sp > 1, 4, 2)
        cp_calls = np.where(c.ulysses > 0, 4, 2 * (c.cp - 1))
        ep_calls = 2 * (c.ep > 1)
        blocks = 1 + np.maximum(1, c.experts_per_token)
        reduced, gathered = c.gradient_bytes * own, np.where(c.zero > 0, c.weight_bytes, c.gradient_bytes) * own
        unshared = (shard * c.replicas - own) / np.maximum(c.ep - 1, 1) * (c.dp * c.cp == 1)  # experts with no replica
        dense = 1 - unshared / own
        terms = {
            "count": np.concatenate([pp > 1, np.maximum(pp - 2, 0), 0 * pp + 1], 1),
            "micro_batches": c.micro_batches,
            "flops": 2 * c.tokens * c.layers * c.active_in_layer * (forwards + 2) + is_last * 6 * c.logits * c.hidden,
            # Flash attention skips the masked half, and computes the scores again in backward.
            "attention": c.layers * 4 * c.tokens * c.sequence * c.query_width * (1 - c.flash / 2),
            "bytes": c.layers * activations + per_weight * own,
            "loss": is_last * _BYTES_PER_LOGIT * c.logits,
            "update": _BYTES_PER_UPDATE * np.where(c.zero > 0, shard, own),
            "forwards": forwards,
            "stalls": is_last + 2 * (pp > 1),
            "operators": (c.layers + (is_first * 1.0 + is_last) / 2) * _OPERATORS,
            "tp_calls": c.layers * (tp_calls + ep_calls),
            "cp_calls": c.layers * cp_calls,
            "peers": c.layers * (c.ulysses * cp_calls * c.cp + ep_calls * c.ep),
            "tp": (c.layers * blocks * (forwards + 1) + is_first + is_last) * 2 * c.residual_bytes,
            "ulysses": c.ulysses * c.layers * exchanged * (forwards + 1),
            "ring": (1 - c.ulysses) * c.layers * element * c.tokens * 2 * c.kv_width * (c.cp - 1) * (forwards + 2),
            "ep": c.layers * 2 * c.experts_per_token * c.residual_bytes / c.sp * (forwards + 1),
            "pp": (pp > 1) * 2 * c.residual_bytes / c.sp,
            "dp_each": dense * ((c.zero >= 2) * reduced + (c.zero == 3) * 2 * element * own),  # for a micro-batch
            "dp_once": dense * ((c.zero < 2) * reduced + (c.zero < 3) * gathered),
            "tied": c.tied * (pp > 1) * (is_first | is_last) * c.gradient_bytes * c.embedding,
        }
        terms["attention"] = terms["attention"] * (forwards + 2 + c.flash / 2)
        terms["operators"] = terms["operators"] + c.layers * has_experts * _ROUTING_OPERATORS
        self._terms = {name: np.asarray(each, np.float32) for name, each in terms.items()}
        # In Megatron's order of ranks: each group's size, and how many consecutive ranks it stretches over.
        groups = {
            "tp": (c.tp, c.tp),
            "cp": (c.cp, c.tp * c.cp),
            "ep": (c.ep, c.tp * c.ep),
            "dp": (c.replicas, c.tp * c.replicas),
            "pp": (np.minimum(pp, 2), c.tp * c.replicas * pp),
        }
        self._groups = {
            axis: [each.astype(np.float32) for each in ((size - 1) / size, np.log(np.maximum(size - 1, 1)))]
            for axis, (size, _) in groups.items()
        }
        self._crosses = {axis: stretch > c.ranks_per_node for axis, (_, stretch) in groups.items()}

    def _links(self, k: Constants) -> tuple[dict[str, Array], dict[str, Array]]:
        """By axis, the seconds for a byte that is sent to one peer, and for a byte of a collective's whole buffer."""
        link = k["s_per_flop"] * k["flops_per_link_byte"]
        direct, collective = {}, {}
        for axis, (share, log_peers) in self._groups.items():
            crosses = self._crosses[axis]
            direct[axis] = link * np.where(crosses, k["between_nodes"], np.float32(1))
            collective[axis] = direct[axis] * share * np.exp(-k["mesh"] * (log_peers * ~crosses))
        return direct, collective

    def times(self, k: Constants) -> Times:
        t, (direct, collective) = self._terms, self._links(k)
        byte_s, passes = k["s_per_flop"] * k["flops_per_memory_byte"], t["forwards"] + k["backward_launches"]

        # One micro-batch on each stage.
        attention = k["s_per_flop"] * k["attention"] * t["attention"]
        compute = k["s_per_flop"] * t["flops"] + attention + byte_s * t["bytes"] + byte_s * k["loss"] * t["loss"]
        compute += k["kernel_s"] * passes * t["operators"]
        wires = {
            "tp": collective["tp"] * t["tp"],
            "cp": collective["cp"] * t["ulysses"],
            "ep": collective["ep"] * t["ep"],
            "pp": direct["pp"] * t["pp"],
        }
        ring, sharded = direct["cp"] * t["ring"], collective["dp"] * t["dp_each"]
        exposed = sum(k[axis] * each for axis, each in wires.items()) + k["cp"] * _left_over(ring, attention)
        exposed = exposed + k["latency_s"] * ((t["tp_calls"] + t["cp_calls"]) * (t["forwards"] + 1))
        exposed = exposed + _left_over(sharded, compute)
        device = compute + exposed
        calls = k["tp_launches"] * t["tp_calls"] + k["cp_launches"] * t["cp_calls"] + k["peer_launches"] * t["peers"]
        host = k["launch_s"] * passes * (t["operators"] + calls)
        longer = np.maximum(device, host)
        stage = longer * (1 + (np.minimum(device, host) / longer) ** k["overlap"]) ** (1 / k["overlap"])
        stage += k["launch_s"] * k["stall_launches"] * t["stalls"]

        # The iteration. The slowest stage runs every micro-batch, and waits for one to pass through the others.
        count, micro_batches = t["count"], t["micro_batches"]
        is_slowest = _is_largest(stage)
        slowest = _total(stage * is_slowest)
        update, reduction = byte_s * k["optimizer"] * t["update"], collective["dp"] * t["dp_once"]
        tied = direct["pp"] * t["tied"]
        own_compute, own_exposed = _total(compute * is_slowest), _total(exposed * is_slowest)
        parts = (
            micro_batches * own_compute + _largest(update),
            micro_batches * own_exposed + _largest(k["dp"] * reduction + tied),
            np.maximum(_total(stage * count) - slowest, 0),
            micro_batches * np.maximum(slowest - own_compute - own_exposed, 0) + k["other_s"],
        )

        def rank_means() -> list[Array]:
            shares = count / count.sum(-1, keepdims=True)
            on_wire = micro_batches * (sum(wires.values()) + ring + sharded) + reduction + tied
            return [_total(each * shares) for each in (micro_batches * (stage - exposed) + update, update, on_wire)]

        return Times(parts[0] + parts[1] + parts[2] + parts[3], parts, rank_means)


def _left_over(transfer: Array, beside: Array) -> Array:
    """Of a transfer beside some computation: little if it is the shorter, and the difference if far longer."""
    return np.asarray(transfer * (transfer / (transfer + beside)))


# numpy reduces a last axis of three far more slowly than it adds three arrays.
def _total(stages: Array) -> Array:
    return np.asarray(stages[..., :1] + stages[..., 1:2] + stages[..., 2:])


def _largest(stages: Array) -> Array:
    return np.asarray(np.maximum(np.maximum(stages[..., :1], stages[..., 1:2]), stages[..., 2:]))


def _is_largest(stages: Array) -> Array:
    """Stages that are equal share the title."""
    marks = (stages == _largest(stages)).astype(np.float32)
    return np.asarray(marks / _total(marks))
