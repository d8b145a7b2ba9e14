"""The fork server, from which tests start their other processes.

Importing torch and transformers is most of a process's start, so the server does it once. Python
has one such server for a process, with one list of modules, so every user adds to the list here.
"""

import multiprocessing

_preloaded = []


def preloading(*modules):
    """The context whose processes have `modules` already. Call it while tests are collected."""
    _preloaded.extend(modules)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*_preloaded, "tests.preload"])
    return context
