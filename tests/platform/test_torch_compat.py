"""Each private name of PyTorch that we use still does what we need. After an upgrade, a failure here names it."""

import re

import pytest
import torch

from harness.helpers import ROOT
from orchestrator.platform import torch_compat

aten = torch.ops.aten


def test_no_other_module_uses_a_private_name_of_torch():
    private = re.compile(r"\btorch(\.(?!ops\b)[a-z]\w*)*\._(?!_(version|file)__)|\._(opname|overloadname|schema)\b")
    files = [file for file in (ROOT / "orchestrator").rglob("*.py") if file.name != "torch_compat.py"]
    assert [f"{f.name}: {line}" for f in files for line in f.read_text().splitlines() if private.search(line)] == []


def test_overloads_have_their_types_names_and_schemas():
    assert isinstance(aten.add_.Tensor, torch_compat.OpOverload)
    assert isinstance(aten.add_, torch_compat.OpOverloadPacket)
    assert torch_compat.base_name(aten.add_.Tensor) == "add_"
    assert [argument.name for argument in torch_compat.schema_of(aten.add_.Tensor).arguments] == [
        "self",
        "other",
        "alpha",
    ]


def test_an_overload_is_found_from_its_arguments():
    assert torch_compat.overload_for("aten::sum", [torch.ones(2), [0]], {}) == "dim_IntList"


def test_the_backward_pass_can_be_told_from_the_forward():
    x, seen = torch.ones(1, requires_grad=True), [torch_compat.in_backward_pass()]
    x.register_hook(lambda _: seen.append(torch_compat.in_backward_pass()))
    x.sum().backward()
    assert seen == [False, True]


def test_a_write_moves_the_version():
    x = torch.ones(2)
    assert torch_compat.version_of(x) < torch_compat.version_of(x.neg_())


def test_a_number_is_added_to_each_tensor_in_place():
    tensors = [torch.zeros(2), torch.ones(2)]
    torch_compat.add_to_each(tensors, 2.0)
    assert [tensor.tolist() for tensor in tensors] == [[2, 2], [3, 3]]


def test_a_storage_lies_over_memory_that_it_does_not_own():
    owner = torch.arange(4, dtype=torch.uint8)
    assert list(torch_compat.storage_at(owner.data_ptr() + 1, 2, owner.device)) == [1, 2]


def test_tree_leaves_flattens_arguments():
    assert torch_compat.tree_leaves(([1, (2,)], {"a": 3})) == [1, 2, 3]


def test_raw_indices_and_values_keep_repeats():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert [part.tolist() for part in torch_compat.raw_indices_and_values(sparse)] == [[[1, 1]], [2.0, 3.0]]


def test_an_observer_sees_each_call_and_counts_as_an_active_mode():
    seen = []

    class Observer(torch_compat.OperatorObserver):
        def handle(self, op, args, kwargs):
            seen.append(op)
            return op(*args, **kwargs)

    x = torch.ones(2)
    with Observer():
        x.neg()
        assert torch_compat.active_modes() == 1
    with torch.device("cpu"):
        assert torch_compat.active_modes() == 1
    assert (seen, torch_compat.active_modes()) == ([aten.neg.default], 0)
    assert all(
        hasattr(torch_compat.TorchDispatchMode, hook) for hook in ("ignore_compile_internals", "_should_skip_dynamo")
    )


def test_the_chosen_default_device_tells_cpu_from_none():
    torch.set_default_device("cpu")
    try:
        assert torch_compat.chosen_default_device() == torch.device("cpu")
    finally:
        torch.set_default_device(None)
    assert torch_compat.chosen_default_device() is None


def test_python_kernels_lists_a_registration():
    library = torch.library.Library("compatlib", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", torch.clone, "CPU")
    assert "compatlib/same/CPU" in torch_compat.python_kernels()


def test_each_backend_switch_takes_its_default_and_what_it_gives():
    for name, (read, write, default) in torch_compat.backend_switches().items():
        before = read()
        write(default)
        write(before)
        assert read() == before, name


def test_the_older_cudnn_switch_can_be_read_whatever_the_newer_ones_say():
    before = torch_compat.get_fp32_precision("cuda", "all")
    with torch_compat.cudnn_allow_tf32_follows_convolutions():
        torch_compat.set_fp32_precision("cuda", "all", "ieee")
        found = torch.backends.cudnn.allow_tf32, torch.backends.cudnn.conv.fp32_precision == "tf32"
        torch_compat.set_fp32_precision("cuda", "all", before)
    assert found[0] is found[1]


def test_a_global_hook_is_in_one_of_the_tables():
    with torch.nn.modules.module.register_module_forward_hook(print):
        assert [hook for table in torch_compat.global_module_hooks() for hook in table.values()] == [print]


def test_hooks_on_saved_tensors_are_observers():
    with torch.autograd.graph.save_on_cpu():
        assert torch_compat.active_observers() == 1


def test_dynamo_and_inductor_have_what_the_inductor_backend_uses():
    dynamo = torch_compat.dynamo()
    assert torch_compat.dynamo_is_loaded()
    assert callable(dynamo.reset) and callable(dynamo.config.patch) and issubclass(dynamo.exc.Unsupported, Exception)
    assert torch_compat.inductor_options("max-autotune")["max_autotune"] is True
    assert torch_compat.count_inductor_kernels()() == 0


@pytest.mark.gpu
def test_spin_holds_the_current_stream_until_it_is_waited_for():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        assert torch_compat.current_stream_handle(torch.device("cuda", 0)) == stream.cuda_stream
        torch_compat.spin(10**9)
    assert not stream.query()
    torch_compat.wait_for_gpu()
    assert stream.query()


def test_dispatch_modes_are_counted():
    with torch_compat.OperatorObserver():
        assert torch_compat.dispatch_modes() == 1


@pytest.mark.parametrize(("number", "promoted"), [(2.5, torch.float32), (2, torch.int8), (True, torch.int8)])
def test_a_wrapped_number_promotes_as_a_number_does(number, promoted):
    wrapped = torch_compat.wrapped_number(number).detach()
    assert (wrapped.item(), torch.result_type(torch.ones((), dtype=torch.int8), wrapped)) == (number, promoted)


def test_a_function_can_be_hidden_from_dynamo_and_a_library_removed():
    torch_compat.hide_from_dynamo(lambda: None)
    library = torch.library.Library("aten", "IMPL")
    library.impl("sinc", lambda x: x, "XLA")
    torch_compat.remove_kernels(library)
    assert "aten/sinc/XLA" not in torch_compat.python_kernels()


@pytest.mark.gpu
def test_what_a_planned_launch_calls_agrees_with_the_public_functions():
    assert torch_compat.current_gpu() == torch.cuda.current_device()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert torch_compat.stream_handle_of_gpu(0) == stream.cuda_stream
    made = torch_compat.empty_on_current_gpu((2, 3), (1, 2), torch.float16)
    assert (made.shape, made.stride(), made.dtype, made.is_cuda) == ((2, 3), (1, 2), torch.float16, True)


def test_a_composite_is_told_from_an_operator_with_a_kernel():
    assert [torch_compat.is_composite(op.default, "CPU") for op in (aten.linear, aten.relu, aten.clone)] == [
        True,
        False,
        False,
    ]


def test_ordinary_tensors_have_the_expected_dispatch_keys_and_lazy_views_do_not(device):
    for inference in (False, True):
        with torch.inference_mode(inference):
            x = torch.ones(2, device=device) * 1j
        assert torch_compat.dispatch_keys(x) == torch_compat.dispatch_keys_of_new_tensor(device.upper(), inference)
        assert torch_compat.dispatch_keys(x.conj()) != torch_compat.dispatch_keys(x)


def test_modes_and_transforms_are_seen_and_can_be_stepped_around():
    seen = [torch_compat.is_under_transform()]
    torch.vmap(lambda x: seen.append(torch_compat.is_under_transform()) or x)(torch.ones(2))
    with torch_compat.OperatorObserver():
        seen.append(torch_compat.is_under_transform())
        with torch_compat.without_modes():
            seen.append(torch_compat.is_under_transform())
    assert seen == [False, True, True, False]


def test_autograd_autocast_and_torch_function_can_be_switched_off():
    x = torch.ones(2, 2, requires_grad=True)
    with (
        torch.autocast("cpu"),
        torch.device("meta"),
        torch_compat.below_autograd_and_autocast(),
        torch_compat.without_torch_function(),
    ):
        product, made = x @ x, torch.empty(1)
    assert (product.dtype, product.requires_grad, made.is_cpu) == (torch.float32, False, True)


def test_only_a_cpp_symbol_is_demangled():
    assert [torch_compat.demangle(name) for name in ("_Z3addPfi", "f")] == ["add(float*, int)", "f"]
