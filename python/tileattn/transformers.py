"""tileattn as an attention implementation of Hugging Face transformers."""

from tileattn import _optional

__all__ = ["register"]


def register() -> None:
    """Lets models be loaded with, or switched to, ``attn_implementation="tileattn"``.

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
    from tileattn._transformers import attention, hooks, loading, masks

    transformers.AttentionInterface.register("tileattn", attention.attend)
    transformers.AttentionInterface.register("paged|tileattn", attention.attend_in_continuous_batch)
    # Without this, transformers would drop the padding.
    transformers.AttentionMaskInterface.register("tileattn", masks.describe_mask)
    hooks.install()
    loading.watch()
