from concurrent.futures import ThreadPoolExecutor

import pytest
import torch  # noqa: F401  It loads OpenMP.

from trainbridge.step.inbox import Inbox


@pytest.mark.parametrize("may_spin", [True, False])
def test_no_message_is_lost_or_heard_twice_however_the_reader_waits(may_spin):
    there, back, rounds = Inbox(may_spin), Inbox(may_spin), range(200)

    def echo():
        for at in rounds:
            back.put([there.get(is_soon=bool(at % 3)) for _ in range(2)])

    with ThreadPoolExecutor(1) as pool:
        pool.submit(echo)
        for at in rounds:
            there.put(at)
            there.put(-at)
            assert back.get(is_soon=True) == [at, -at]
