import threading

import pytest
import torch

from minitrain.profiler.capture.meters import meter_for


@pytest.mark.usefixtures("device")  # which collects earlier tests' garbage
def test_counts_stay_exact_while_other_threads_allocate():
    meter, kept = meter_for(torch.device("cpu")), []

    def work():
        for number in range(3000):
            tensor = torch.empty(1 + number % 50, dtype=torch.uint8)
            if number % 100 == 0:
                kept.append(tensor)

    threads = [threading.Thread(target=work) for _ in range(3)]
    before = meter.read()
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        reading = meter.read()
        assert reading.live_bytes <= reading.peak_bytes <= before.live_bytes + 90 + 3 * 2 * 50
    after = meter.read()
    assert (after.live_bytes - before.live_bytes, after.blocks - before.blocks) == (90, 90)
    assert after.allocations - before.allocations == 9000
