"""vLLM's command, with its engine and workers forked so that vLLM is imported only once.

On a CPU vLLM spawns them in order to bind their threads, which these tests do not. Importing is
most of a small server's start. The demos and benchmarks start their servers as users do.
"""

import multiprocessing
import runpy

from vllm.utils import system_utils

system_utils.get_mp_context = lambda: multiprocessing.get_context("fork")
runpy.run_module("vllm.entrypoints.cli.main", run_name="__main__")
