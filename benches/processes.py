"""Measuring in a new process, where no space that was freed earlier can be reused."""

import concurrent.futures
import multiprocessing


def in_new_process(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
