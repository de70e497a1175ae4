from concurrent.futures import ThreadPoolExecutor, wait

from orchestrator.actors.start_batches import StartBatches


def test_a_start_waits_for_another_or_for_the_gpu_to_be_idle():
    batches = StartBatches(patience_s=600)
    batches.wait_for_others()
    with ThreadPoolExecutor(2) as threads:
        with batches.busy():
            first = threads.submit(batches.wait_for_others)
            assert not wait([first], 0.05).done
            assert len(wait([first, threads.submit(batches.wait_for_others)], 30).done) == 2
            last = threads.submit(batches.wait_for_others)
            assert not wait([last], 0.05).done
        assert wait([last], 30).done
