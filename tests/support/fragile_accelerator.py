"""A simulated accelerator that dies, or hangs, on a request with a certain seed."""

import os
import time

from benchmarks.gpu.accelerator import Simulated

KILLS, HANGS = 13, 17


class Fragile(Simulated):
    def execute_model(self, step, non_block=False):
        seeds = {new.sampling_params.seed for new in step.scheduled_new_reqs}
        if KILLS in seeds:
            os._exit(1)
        time.sleep(3600 * (HANGS in seeds))
        return super().execute_model(step, non_block)
