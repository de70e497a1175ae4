"""Which of a cluster's GPUs a run takes. The nodes are records, and Ray does not run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from orchestrator.actors.gpu_nodes import GpuNode
from orchestrator.actors.placement import Placement, ResourceRequest
from orchestrator.actors.waiting import choose
from orchestrator.config import ClusterConfig
from orchestrator.errors import UserError
from orchestrator.records import Environment
from tests.platform.stand_ins import A100_40, A100_80, H100

SMALL = GpuNode("small", ("A100",), 8, 8, (A100_40,) * 8)
LARGE = GpuNode("large", ("A100", "A100-80G"), 4, 4, (A100_80,) * 4)
BOTH = GpuNode("both", ("A100",), 2, 2, (A100_40, A100_80))
HOPPER = GpuNode("hopper", ("H100",), 1, 1, (H100,))


def placement(nodes, model):
    survey = SimpleNamespace(nodes=lambda wait_s=0: list(nodes))
    return Placement(ResourceRequest(4, True, "A100", False, True, None, model, survey))


def started_on(model):
    return Environment("host", "cuda", "", {}, {}, model.name, gpu_memory_bytes=model.memory_bytes - (800 << 20))


@pytest.mark.parametrize(
    ("settings", "resumed_on", "model", "free"),
    [
        ({}, None, A100_80, 5),
        ({"gpus": 8, "gpu_type": "A100"}, None, A100_40, 9),
        ({"gpus": 12, "gpu_type": "A100"}, None, A100_40, 9),
        ({"gpus": 8, "gpu_memory_gb": 80}, None, A100_80, 5),
        ({"gpu_type": "A100-80G"}, None, A100_80, 4),
        ({}, A100_40.name, A100_40, 9),
    ],
)
def test_one_model_is_chosen_whatever_the_order_of_the_nodes(settings, resumed_on, model, free):
    for nodes in ([SMALL, LARGE, BOTH], [BOTH, LARGE, SMALL]):
        choice = choose(ClusterConfig(**settings), nodes, resumed_on)
        assert (choice.model, choice.free_among(nodes)) == (model, free)


def test_a_size_settles_which_type_is_meant_and_otherwise_the_user_has_to():
    assert choose(ClusterConfig(gpu_memory_gb=40), [SMALL, HOPPER], None).gpu_type == "A100"
    with pytest.raises(UserError, match=r"Add cluster\.gpu_type=A100"):
        choose(ClusterConfig(), [SMALL, HOPPER], None)


def test_a_node_that_cannot_name_its_gpus_is_judged_by_its_types():
    nodes = [replace(LARGE, models=())]
    assert [choose(ClusterConfig(gpu_memory_gb=gb), nodes, None).free_among(nodes) for gb in (40, 80)] == [0, 4]


def test_a_node_of_other_gpus_that_joins_during_a_run_is_skipped():
    nodes = [LARGE]
    workers = placement(nodes, A100_80)
    assert workers.admits("large", started_on(A100_80)) and "label_selector" not in workers.options()
    nodes.append(SMALL)
    assert not workers.admits("small", started_on(A100_40))
    assert workers.avoids("small") and workers.options()["label_selector"] == {"ray.io/node-id": "!in(small)"}
    assert workers.free_gpus() == 4


def test_on_a_node_of_both_kinds_each_gpu_is_judged_as_its_worker_starts():
    workers = placement([BOTH], A100_80)
    assert [workers.admits("both", started_on(model)) for model in (A100_40, A100_80)] == [False, True]
    assert not workers.avoids("both")


def test_without_nvml_the_first_worker_sets_the_model():
    workers = placement([replace(BOTH, models=())], None)
    assert [workers.admits("both", started_on(model)) for model in (A100_40, A100_80, A100_40)] == [True, False, True]
