"""Flex attention's forward and backward pass with real values, on a CPU.

torch refuses a gradient there, though only Inductor lacks one. So graphs are traced as on a GPU, and run unfused.
"""

from contextlib import contextmanager
from functools import partial
from unittest import mock

import torch
from torch.nn.attention import flex_attention

from gpu.trainers.tree_attention import _compiled_flex_attention


@contextmanager
def flex_on_cpu():
    """Yields a list of the graphs that are compiled meanwhile."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with (
        mock.patch.object(flex_attention, "_validate_device", lambda *tensors: None),
        mock.patch.object(torch, "compile", partial(torch.compile, backend=backend)),
    ):
        try:
            yield graphs
        finally:
            _compiled_flex_attention.cache_clear()
