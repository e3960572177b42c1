"""The risk sets of a Cox model, as a graph in which overlapping sets share their sums.

The first n nodes are the rows, with the value `exp(η)`. Every other node is a weighted sum of
earlier nodes, and each term of the partial likelihood is one node. Nothing is subtracted, so a sum
is accurate with or without late entry.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from spectre.runtime.types import FloatArray, IndexArray


class RiskGraph(NamedTuple):
    """Edges, each of which follows all edges into its source; and the terms' nodes and weights."""

    sources: NDArray[np.uint32]
    destinations: NDArray[np.uint32]
    edge_weights: FloatArray
    term_nodes: IndexArray
    term_weights: FloatArray
    node_count: int


class RiskSets(NamedTuple):
    """A graph and the terms of its partial likelihood, in the order of stratum and time."""

    graph: RiskGraph
    term_rows: IndexArray
    """A row whose event is at each term's time."""
    saturated_sums: FloatArray
    """Each term's sum at `η = 0` over the rows of its events alone."""


def build_risk_sets(
    intervals: FloatArray,
    is_event: IndexArray,
    weights: FloatArray,
    uses_efron: bool,
    is_shallow: bool = False,
) -> RiskSets:
    """Build the risk sets of rows with `intervals` (n, 3), of which at least one has an event.

    A row is at risk at the event times of its stratum in `(start, stop]`. With `is_shallow`, all
    rows enter through the segment tree, so that no path is longer than its height.
    """
    row_count, strata = len(weights), intervals[:, 2].astype(np.int64)
    times = np.unique(intervals[is_event != 0, 1])
    stratum_keys = strata * (len(times) + 1)
    start_keys, stop_keys = (stratum_keys + times.searchsorted(t, "right") for t in intervals.T[:2])
    event_rows = np.flatnonzero(is_event)
    event_rows = event_rows[stop_keys[event_rows].argsort(kind="stable")]
    keys, first_events, tie_counts = np.unique(
        stop_keys[event_rows], return_index=True, return_counts=True
    )
    time_count, event_times = len(keys), np.repeat(np.arange(len(keys)), tie_counts)
    event_weights = np.add.reduceat(weights[event_rows], first_events)
    # Row i is at risk at the event times `first[i]:last[i]`.
    first, last = keys.searchsorted(start_keys, "right"), keys.searchsorted(stop_keys, "right")
    is_tied = uses_efron & (tie_counts[event_times] > 1)
    last[event_rows[is_tied]] -= 1  # Efron's terms have a separate sum over tied events.
    is_late = (is_shallow | (first > keys.searchsorted(stratum_keys, "right"))) & (first < last)
    edges, node_count = _link_late_rows(np.flatnonzero(is_late), first, last, weights, time_count)

    # The rows that are at risk from the start of their stratum form a chain, last time first.
    chain = node_count + np.arange(time_count)[::-1]
    rows = np.flatnonzero(~is_late & (first < last))
    edges.append((rows, chain[last[rows] - 1], weights[rows]))
    links = np.flatnonzero((np.diff(keys // (len(times) + 1)) == 0) & (not is_shallow))
    edges.append((chain[links + 1], chain[links], np.ones(len(links))))
    risk_nodes, node_count = chain, node_count + time_count
    if is_late.any():
        risk_nodes, ones = node_count + np.arange(time_count), np.ones(time_count)
        tree_leaves = row_count + time_count + np.arange(time_count)
        edges += [(chain, risk_nodes, ones), (tree_leaves, risk_nodes, ones)]
        node_count += time_count

    terms = risk_nodes, event_weights, event_rows[first_events], event_weights
    if is_tied.any():
        tied_rows, tied_times = event_rows[is_tied], event_times[is_tied]
        tie_nodes = node_count + np.cumsum(tie_counts > 1)[tied_times] - 1
        tied_terms = tie_nodes[-1] + 1 + np.arange(len(tied_rows))
        ranks = np.arange(len(event_rows)) - first_events[event_times]
        fractions = 1.0 - ranks / tie_counts[event_times]
        edges.append((tied_rows, tie_nodes, weights[tied_rows]))
        edges.append((tie_nodes, tied_terms, fractions[is_tied]))
        edges.append((risk_nodes[tied_times], tied_terms, np.ones(len(tied_rows))))
        term_nodes, node_count = risk_nodes[event_times], int(tied_terms[-1]) + 1
        term_nodes[is_tied] = tied_terms
        mean_weights = (event_weights / tie_counts)[event_times]
        terms = term_nodes, mean_weights, event_rows, event_weights[event_times] * fractions
    sources, destinations, edge_weights = map(np.concatenate, zip(*edges, strict=True))
    # The rows come first and in order, so that successive edges seldom update the same node.
    order = np.where(sources < row_count, sources, destinations).argsort(kind="stable")
    sources, destinations = (nodes[order].astype(np.uint32) for nodes in (sources, destinations))
    term_nodes, term_weights, *term_details = terms
    graph = RiskGraph(
        sources, destinations, edge_weights[order], term_nodes.copy(), term_weights, node_count
    )
    return RiskSets(graph, *term_details)


def factor_risk_graph(graph: RiskGraph, rows: IndexArray, row_count: int) -> tuple[Any, Any]:
    """Return sparse `B` and `A` for a shallow graph, such that `B A exp(η)` has the terms' sums.

    The graph's rows are those at `rows` among `row_count`.
    """
    coordinates, count = (graph.destinations, graph.sources), len(rows)
    edges = scipy.sparse.csr_array((graph.edge_weights, coordinates), (graph.node_count,) * 2)
    paths = total = scipy.sparse.eye_array(graph.node_count, format="csr")[graph.term_nodes, count:]
    while (paths := paths @ edges[count:, count:]).nnz:
        total = total + paths
    return total, edges[count:, :count] @ scipy.sparse.eye_array(row_count, format="csr")[rows]


def _link_late_rows(
    rows: IndexArray, first: IndexArray, last: IndexArray, weights: FloatArray, time_count: int
) -> tuple[list[tuple[IndexArray, IndexArray, FloatArray]], int]:
    """Return the edges of a segment tree over the event times, and the node count so far."""
    row_count, edges = len(weights), []
    if not len(rows):
        return [], row_count
    low, high = first[rows] + time_count, last[rows] + time_count
    while len(rows):
        for is_linked, nodes in ((low % 2 == 1, low), (high % 2 == 1, high - 1)):
            edges.append((rows[is_linked], row_count + nodes[is_linked], weights[rows[is_linked]]))
        low, high = (low + 1) // 2, high // 2
        rows, low, high = (array[low < high] for array in (rows, low, high))
    children = np.arange(2, 2 * time_count)
    edges.append((row_count + children // 2, row_count + children, np.ones(len(children))))
    return edges, row_count + 2 * time_count
