"""Carrying a state that an earlier release saved into today's."""

import optax

from dosa_optax._core.trees import Tree


def migrate(saved: Tree, optimizer: optax.GradientTransformation, params: Tree) -> Tree:
    """Turns a state that an earlier release saved into a state for `optimizer`."""
    raise NotImplementedError("The readers of formats 1 and 2 follow in the next commits.")
