"""kvferry's transfer backend for SGLang: `--disaggregation-transfer-backend kvferry`.

SGLang calls `register` through this package's entry point. Only `internals` imports SGLang, so
that the rest can be tested without it.
"""

__all__ = ["register"]


def register() -> None:
    """Makes the backend known to SGLang, in this process."""
    from . import internals

    internals.install()
