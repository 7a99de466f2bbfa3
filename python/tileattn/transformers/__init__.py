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
    from tileattn.transformers import _attention, _hooks, _loading, _masks

    transformers.AttentionInterface.register("tileattn", _attention.attend)
    transformers.AttentionInterface.register(
        "paged|tileattn", _attention.attend_in_continuous_batch
    )
    # Without this, transformers would drop the padding.
    transformers.AttentionMaskInterface.register("tileattn", _masks.describe_mask)
    _hooks.install()
    _loading.watch()
