"""Kernels on the graph of the risk sets.

Each term of the partial likelihood is a multinomial loss over its risk set. An edge's *share* is
its fraction of its destination's sum. The gradient is the *flow* of the terms' weights to the rows
along these shares. Arrays have one row for each fit.
"""

from typing import NamedTuple

import numpy as np

from spectre.families.risk_sets import RiskGraph
from spectre.families.separable import bound_divergence
from spectre.linalg.elementary import MIN_EXPONENT, compute_exp
from spectre.linalg.vector_kernels import copy_vector
from spectre.runtime.jit import inner_kernel, kernel
from spectre.runtime.types import FloatArray


class RiskHessian(NamedTuple):
    """The Hessian of one fit, with the buffers of a product."""

    graph: RiskGraph
    shares: FloatArray
    flows: FloatArray
    node_changes: FloatArray
    edge_changes: FloatArray


@inner_kernel
def _fill_vector(out: FloatArray, value: float) -> None:
    for i in range(len(out)):
        out[i] = value


@inner_kernel
def _pass_forward(graph: RiskGraph, factors: FloatArray, values: FloatArray, first: int) -> None:
    """Set the nodes from `first` on to the sums of their sources, times each edge's factor."""
    _fill_vector(values[first:], 0.0)
    for edge in range(len(factors)):
        values[graph.destinations[edge]] += factors[edge] * values[graph.sources[edge]]


@inner_kernel
def _distribute_terms(graph: RiskGraph, shares: FloatArray, flows: FloatArray) -> None:
    """Set `flows` to the flow through each node."""
    _fill_vector(flows, 0.0)
    for term in range(len(graph.term_nodes)):
        flows[graph.term_nodes[term]] = graph.term_weights[term]
    for edge in range(len(shares) - 1, -1, -1):
        flows[graph.sources[edge]] += shares[edge] * flows[graph.destinations[edge]]


@inner_kernel
def _scale_nodes(
    graph: RiskGraph, eta: FloatArray, shifts: FloatArray, sums: FloatArray, factors: FloatArray
) -> None:
    """Write the rows as `exp(shifts) × sums`, and the edges' weights between such scaled nodes."""
    low = high = eta[0]
    for i in range(len(eta)):
        low, high = min(low, eta[i]), max(high, eta[i])
    if low - high > MIN_EXPONENT:
        _fill_vector(shifts, high)
        for i in range(len(eta)):
            sums[i] = compute_exp(eta[i] - high)
        copy_vector(factors, graph.edge_weights)
        return
    # A late risk set may be negligible beside the first, so each node needs its own scale.
    _fill_vector(shifts, -1e300)
    _fill_vector(sums, 1.0)
    copy_vector(shifts[: len(eta)], eta)
    for edge in range(len(factors)):
        destination = graph.destinations[edge]
        shifts[destination] = max(shifts[destination], shifts[graph.sources[edge]])
    for edge in range(len(factors)):
        exponent = shifts[graph.sources[edge]] - shifts[graph.destinations[edge]]
        factors[edge] = graph.edge_weights[edge] * compute_exp(exponent)


@kernel
def evaluate_fits(
    graph: RiskGraph,
    values: FloatArray,
    term_shifts: FloatArray,
    term_sums: FloatArray,
    shares: FloatArray,
) -> None:
    """Replace the linear predictors `values` (m, n) by the rows' flows, and fill the other arrays.

    A term's sum is `exp(term_shifts) × term_sums`.
    """
    shifts, sums = np.empty(graph.node_count), np.empty(graph.node_count)
    scratch, row_count = np.empty(graph.node_count), values.shape[1]
    for fit in range(len(values)):
        factors = shares[fit]
        _scale_nodes(graph, values[fit], shifts, sums, factors)
        _pass_forward(graph, factors, sums, row_count)
        for term in range(len(graph.term_nodes)):
            node = graph.term_nodes[term]
            term_shifts[fit, term], term_sums[fit, term] = shifts[node], sums[node]
        for node in range(row_count, graph.node_count):
            scratch[node] = 1.0 / max(sums[node], 1e-300)
        for edge in range(len(factors)):
            factors[edge] *= sums[graph.sources[edge]] * scratch[graph.destinations[edge]]
        _distribute_terms(graph, factors, scratch)
        copy_vector(values[fit], scratch)


@kernel
def compute_flows(graph: RiskGraph, shares: FloatArray) -> FloatArray:
    """Return the flow through each node, for the `shares` of one fit."""
    flows = np.empty(graph.node_count)
    _distribute_terms(graph, shares, flows)
    return flows


@inner_kernel
def _differentiate_flows(
    graph: RiskGraph,
    shares: FloatArray,
    flows: FloatArray,
    vector: FloatArray,
    node_changes: FloatArray,
    edge_changes: FloatArray,
) -> None:
    """Write the derivatives of the node and edge flows as `η` moves along `vector`."""
    means = node_changes
    copy_vector(means[: len(vector)], vector)
    _pass_forward(graph, shares, means, len(vector))
    for edge in range(len(shares)):
        source, destination = graph.sources[edge], graph.destinations[edge]
        edge_changes[edge] = flows[destination] * (means[source] - means[destination])
    _fill_vector(node_changes, 0.0)
    for edge in range(len(shares) - 1, -1, -1):
        change = shares[edge] * (edge_changes[edge] + node_changes[graph.destinations[edge]])
        edge_changes[edge] = change
        node_changes[graph.sources[edge]] += change


@inner_kernel
def multiply_risk_hessian(hessian: RiskHessian | None, vector: FloatArray, out: FloatArray) -> bool:
    """Write `H @ vector` to `out`, if there is a `hessian`. numba compiles only one branch."""
    if hessian is None:
        return False
    else:
        graph, shares, flows, node_changes, edge_changes = hessian
        _differentiate_flows(graph, shares, flows, vector, node_changes, edge_changes)
        copy_vector(out, node_changes)
        return True


@kernel
def multiply_hessian(graph: RiskGraph, shares: FloatArray, vectors: FloatArray) -> None:
    """Multiply `vectors` (m, n) in place by the Hessians of `shares`, (m, edges) or (1, edges)."""
    flows, changes = np.empty(graph.node_count), np.empty(graph.node_count)
    edge_changes = np.empty(shares.shape[1])
    for i in range(len(vectors)):
        fit_shares = shares[min(i, len(shares) - 1)]
        if i < len(shares):
            _distribute_terms(graph, fit_shares, flows)
        _differentiate_flows(graph, fit_shares, flows, vectors[i], changes, edge_changes)
        copy_vector(vectors[i], changes)


@kernel
def build_dual_flows(
    graph: RiskGraph,
    shares: FloatArray,
    model_shares: FloatArray,
    steps: FloatArray,
    gaps: FloatArray,
) -> None:
    """Replace `steps` (m, n) by the rows' flows that the Hessians of `model_shares` predict.

    Any shares give a dual point, whose Fenchel gap is their divergence from `shares`. A node
    without flow keeps `shares`, and so does an edge whose share is zero.
    """
    flows, model_flows = np.empty(graph.node_count), np.empty(graph.node_count)
    totals, dual_shares = np.empty(graph.node_count), np.empty(shares.shape[1])
    for i in range(len(steps)):
        model = model_shares[min(i, len(model_shares) - 1)]
        if i < len(model_shares):
            _distribute_terms(graph, model, model_flows)
        _differentiate_flows(graph, model, model_flows, steps[i], totals, dual_shares)
        _distribute_terms(graph, shares[i], flows)
        _fill_vector(totals, 0.0)
        for edge in range(len(dual_shares)):
            destination, share = graph.destinations[edge], shares[i, edge]
            flow = max(dual_shares[edge] + share * flows[destination], 0.0)
            dual_shares[edge] = flow if share > 0.0 else 0.0
            totals[destination] += dual_shares[edge]
        for edge in range(len(dual_shares)):
            total = totals[graph.destinations[edge]]
            dual_shares[edge] = dual_shares[edge] / total if total > 0.0 else shares[i, edge]
        _distribute_terms(graph, dual_shares, flows)
        gap = 0.0
        for edge in range(len(dual_shares)):
            share = shares[i, edge]
            ratio = (dual_shares[edge] - share) / max(share, 1e-300)
            gap += flows[graph.destinations[edge]] * share * bound_divergence(ratio)
        gaps[i] = gap
        copy_vector(steps[i], flows)
