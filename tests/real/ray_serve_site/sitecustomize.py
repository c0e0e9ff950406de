"""Ray 2.61 imports a module of vLLM's by a name that vLLM 0.32 does not have.

With this folder on PYTHONPATH, each of Ray's processes finds that module, once it asks for it.
"""

import importlib
import importlib.util
import sys


class CliArgsAlias:
    def find_spec(self, name, path, target=None):
        if name == "vllm.entrypoints.common.cli_args":
            return importlib.util.spec_from_loader(name, self)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        real = importlib.import_module("vllm.entrypoints.launchers.cli_args")
        module.FrontendArgs = real.FrontendArgs


sys.meta_path.append(CliArgsAlias())
