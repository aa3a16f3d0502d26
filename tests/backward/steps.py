"""A small tied model, and the ordinary step to compare `value_and_step` with."""


def in_parts(count):
    """The options for microbatches of a loss that is a mean over its first argument."""
    return {"microbatches": count, "batch_argnums": 1, "weigh": "equally"}
