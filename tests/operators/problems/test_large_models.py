import pytest
import torch

from orchestrator.operators.problems import kernelbench

PROBLEM = """
import torch


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.norm, self.built_on = torch.nn.LayerNorm(8), self.weight.device.type


get_init_inputs, get_inputs = list, lambda: [torch.rand(2, 8)]
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("most", "where"), [(1000, "cpu"), (75, "cuda")])
def test_a_model_with_many_weights_is_built_on_the_gpu_and_so_is_its_solution(tmp_path, monkeypatch, most, where):
    monkeypatch.setattr(kernelbench, "_MOST_HOST_WEIGHTS", most)
    (tmp_path / "problem.py").write_text(PROBLEM)
    problem = kernelbench.KernelBenchProblem(tmp_path / "problem.py", "problem")
    instance = problem.instance(problem.points()[0], torch.device("cuda", 0))
    model, solution = instance.reference, instance.adopt(type(instance.reference))
    assert (model.built_on, solution.built_on) == (where, where) and model.norm.weight.std() > 0
    assert all(map(torch.equal, model.parameters(), solution.parameters()))
