"""An attention back end for vLLM, which finds it through an entry point.

Every vLLM process imports this module, so it only gives names. The rest loads once it is chosen.
"""

from typing import Any as _Any

__all__ = ["register"]


def register() -> None:
    """Makes the back end available. vLLM calls this, once or more in each of its processes."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # a release from before that registry
        return
    _add(AttentionBackendEnum, register_backend, f"{__name__}.Backend")


def _name_in(backends: _Any) -> str:
    """Older releases have one name that all plug-ins share."""
    return "TILEATTN" if hasattr(backends, "register") else "CUSTOM"


def _add(backends: _Any, register_backend: _Any, path: str) -> None:
    name = _name_in(backends)
    if name not in backends.__members__:
        register_backend(name, path)
    elif not backends[name].is_overridden():
        register_backend(backends[name], path)


def __getattr__(name: str) -> type:
    """vLLM wants a class of its own for MLA, but users choose both with one name."""
    if name != "Backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config is not None and config.model_config is not None and config.model_config.use_mla:
        from tileattn.vllm._latent import LatentBackend

        return LatentBackend
    from tileattn.vllm._attention import TileattnBackend

    return TileattnBackend
