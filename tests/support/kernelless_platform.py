"""vLLM's CPU platform, less its demand for Triton: the simulated accelerator runs no kernel."""

from unittest import mock

from vllm.platforms.cpu import CpuPlatform


class Kernelless(CpuPlatform):
    @classmethod
    def check_and_update_config(cls, config):
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(config)
