import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from commands import ENGINES, TRAINBRIDGE, run


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("loop", ["fit", "by-hand", "by-hand-unmanaged"])
def test_memory_and_threads_stay_flat_over_20000_steps_on_both_engines(classes, loop):
    def soak(engine, core):
        # A fixed, touched heap, so that only a leak can move the resident size.
        java = [*TRAINBRIDGE, "java", "-Xms48m", "-Xmx48m", "-XX:+AlwaysPreTouch", "-cp", classes]
        java.append("-XX:MaxDirectMemorySize=12m")  # Unclosed arrays soon reach it.
        return run("taskset", "-c", core, *java, "Soak", engine, loop).stdout

    # Steps this small are mostly hand-offs, which are quickest on one core.
    with ThreadPoolExecutor() as runs:
        reports = list(runs.map(soak, ENGINES, 2 * sorted(os.sched_getaffinity(0))))
    for report in reports:
        table = [map(int, line.split()[:3]) for line in report.splitlines()[1:]]
        steps, resident_kib, threads = zip(*table, strict=True)
        assert steps[-1] == 20_000
        # The first half warms the JIT compiler. A leak of 1 KiB a step would show in the second.
        assert resident_kib[-1] - resident_kib[4] < 10_000, report
        assert threads[-1] <= max(threads[:5]), report
