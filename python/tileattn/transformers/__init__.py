"""tileattn as an attention implementation of Hugging Face transformers."""

from tileattn import _arguments, _optional

__all__ = ["register"]


def register(*, batch_invariant: bool | None = None) -> None:
    """Lets models be loaded with, or switched to, ``attn_implementation="tileattn"``.

    Args:
        batch_invariant: What all models pass to ``tileattn.attention`` under that name. None
            leaves it as it is, which at first is False.

    Raises:
        ImportError: torch or transformers 5 is not installed.
    """
    _optional.require(__name__, "torch")
    transformers = _optional.require(__name__, "transformers")
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise ImportError(
            f"transformers is {transformers.__version__}, but tileattn needs version 5 or later; "
            "run `pip install --upgrade transformers`"
        )
    from tileattn.transformers import _attention, _hooks, _invariance, _loading, _masks

    if batch_invariant is not None:
        _invariance.is_on = _arguments.as_bool("batch_invariant", batch_invariant)
    transformers.AttentionInterface.register("tileattn", _attention.attend)
    transformers.AttentionInterface.register(
        "paged|tileattn", _attention.attend_in_continuous_batch
    )
    # Without this, transformers would drop the padding.
    transformers.AttentionMaskInterface.register("tileattn", _masks.describe_mask)
    _hooks.install()
    _loading.watch()
