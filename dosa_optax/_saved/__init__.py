"""State that was made elsewhere: by another optimizer, or by an earlier release."""

from dosa_optax._saved import export, old_names  # noqa: F401
