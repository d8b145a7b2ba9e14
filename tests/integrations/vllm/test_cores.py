import os
from concurrent.futures import ThreadPoolExecutor

from kvferry.integrations.vllm.cores import on_all_cores


def test_new_threads_escape_a_binding_that_their_starter_keeps():
    def start_from_one_core():
        os.sched_setaffinity(0, [core])
        with on_all_cores(), ThreadPoolExecutor(1) as started:
            inherited = started.submit(os.sched_getaffinity, 0).result()
        return inherited, os.sched_getaffinity(0)

    cores = os.sched_getaffinity(os.getppid())
    core = min(cores)
    with ThreadPoolExecutor(1) as bound:
        assert bound.submit(start_from_one_core).result() == (cores, {core})
