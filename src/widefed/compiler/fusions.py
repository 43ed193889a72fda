"""Fusing ReLU with the dense layer beside it, so that one kernel computes both."""

from typing import Any

from torch import fx

from widefed.compiler.ops import linear_relu, matmul_relu_backward
from widefed.compiler.rewrites import eliminate_dead_code, has_side_effects
from widefed.compiler.torch_internals import aten


def fuse_relu(graph: fx.Graph) -> None:
    writers = [node for node in graph.nodes if has_side_effects(node)]

    def follows(node: Any, op: Any) -> bool:
        """Whether `node` alone reads the result of `op` on a client's own weights."""
        layer = node.args[0]
        if layer.target is not op or len(layer.users) != 1 or layer.kwargs:
            return False
        weights = layer.args[-1]
        while weights.target is aten.t.default:
            weights = weights.args[0]
        # The fused operation runs in the place of `node`, so its operands must not have changed by then.
        return weights.op == "placeholder" and not any(layer < writer < node for writer in writers)

    for node in list(graph.nodes):
        is_relu_backward = node.target is aten.threshold_backward.default and not node.args[2]
        with graph.inserting_before(node):
            if node.target is aten.relu.default and follows(node, aten.addmm.default):
                node.replace_all_uses_with(graph.call_function(linear_relu, node.args[0].args))
            elif is_relu_backward and follows(node, aten.mm.default):
                arguments = (*node.args[0].args, node.args[1])
                node.replace_all_uses_with(graph.call_function(matmul_relu_backward, arguments))
    eliminate_dead_code(graph)
