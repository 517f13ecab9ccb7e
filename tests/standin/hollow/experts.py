"""A router's choices, where there are no logits to choose by. Every expert gets the same number of rows."""

import torch

from tests.standin.host_view import on_host


def load_evenly(routing):
    """`routing` still launches all its kernels. Only the counts that they would give are filled in."""
    route = routing.route

    def evenly(*arguments):
        routes = route(*arguments)
        rows, experts = routes.places.numel(), len(routes.ends)
        on_host(routes.ends).copy_(torch.arange(1, experts + 1) * rows // experts)
        return routes

    routing.route = evenly
