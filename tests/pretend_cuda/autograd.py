"""A backward pass in Python, since torch's engine asks the driver for streams. It runs no hooks."""

from collections import defaultdict
from graphlib import TopologicalSorter

import torch
from torch.autograd.graph import get_gradient_edge


def _from_outputs_to_inputs(roots):
    order, seen, pending = TopologicalSorter(dict.fromkeys(roots, ())), set(roots), list(set(roots))
    while pending:
        node = pending.pop()
        for earlier in (earlier for earlier, _ in node.next_functions if earlier is not None):
            order.add(earlier, node)
            if earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return order.static_order()


def _accumulate(leaf, gradient):
    leaf.grad = torch.empty_like(leaf).copy_(gradient) if leaf.grad is None else leaf.grad + gradient


def run_backward(outputs, seeds, retain_graph, create_graph, inputs=(), allow_unreachable=True, accumulate_grad=True):
    """Stands in for `torch.autograd._engine_run_backward`."""
    sums = defaultdict(dict)

    def send(node, index, gradient):
        if node is not None and gradient is not None:
            expected = node._input_metadata[index]
            gradient = gradient.sum_to_size(expected.shape).to(expected.dtype)
            sums[node][index] = gradient + sums[node][index] if index in sums[node] else gradient

    roots, wanted = ([get_gradient_edge(tensor) for tensor in tensors or ()] for tensors in (outputs, inputs))
    with torch.set_grad_enabled(create_graph):
        for root, seed in zip(roots, seeds, strict=True):
            send(root.node, root.output_nr, seed)
        for node in _from_outputs_to_inputs([root.node for root in roots]):
            if not (arrived := sums[node]):
                continue
            if hasattr(node, "variable"):
                if accumulate_grad:
                    _accumulate(node.variable, arrived[0])
                continue
            # The node of a Function written in Python is not callable.
            results = (node if callable(node) else node.apply)(*map(arrived.get, range(len(node._input_metadata))))
            results = results if isinstance(results, tuple) else (results,)
            if not callable(node):
                results = _of_tensor_inputs(node, results)
            for edge, gradient in zip(node.next_functions, results, strict=True):
                send(*edge, gradient)
    return tuple(sums[edge.node].get(edge.output_nr) for edge in wanted)


def _of_tensor_inputs(node, results):
    """A Function answers for all of its arguments, but has edges only for the tensors among them."""
    needed = iter([result for result, needs in zip(results, node.needs_input_grad, strict=False) if needs])
    return [None if earlier is None else next(needed) for earlier, _ in node.next_functions]
