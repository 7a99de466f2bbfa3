"""vLLM's CPU platform, with the choice of attention back end that its CUDA platform makes."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class StandInPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        """The wheel has none for a CPU."""

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        # Only float32 gives transformers' very tokens, and only tileattn's CPU kernels take it.
        asked = attn_selector_config._asdict() | {"dtype": torch.bfloat16}
        backend = selected_backend.get_class()
        reasons = backend.validate_configuration(device_capability=DeviceCapability(9, 0), **asked)
        if reasons:
            raise ValueError(f"the back end refuses: {reasons}")
        return selected_backend.get_path()

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """vLLM's own would turn off chunked prefill for MLA."""
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"
        vllm_config.compilation_config.cudagraph_capture_sizes = []
