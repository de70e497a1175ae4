import random

from orchestrator.actors import chunked_args


def test_a_large_job_travels_in_parts_that_ray_keeps_out_of_its_object_store():
    value = {"kernels": random.Random(0).randbytes(500_000)}
    parts = chunked_args.parts_of(value)
    assert len(parts) > 1 and all(type(part) is bytes and len(part) < 90_000 for part in parts)
    assert chunked_args.value_of(parts) == value
