"""Nothing that vLLM has is left unclassified, and what cannot be served is refused early."""

import ast
import dataclasses
import importlib
import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import vllm
from vllm.model_executor.models import registry
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core.single_type_kv_cache_manager import SingleTypeKVCacheManager

import kvtier.vllm
from kvtier.errors import UserError
from kvtier.vllm import kinds
from kvtier.vllm.worker import tensors
from tests.vllm import fake_model
from tests.vllm.fake_model import NEWEST
from tests.vllm.rig import FakeExecutor, Worker, prompt, write_model

pytestmark = pytest.mark.fault(3)

VLLM = Path(vllm.__file__).parent
ONLY_BASES = {"KVCacheSpec", "UniformTypeKVCacheSpecs", "_HiSparseAuxiliaryManager"}


@pytest.fixture(scope="module")
def sources():
    return {path: path.read_text() for path in VLLM.rglob("*.py")}


def family_of(root, sources):
    """Its subclasses anywhere in vLLM. Some are in models' own files, which nothing imports."""
    family, newest = {root.__name__: root}, [root.__name__]
    while newest:
        pattern = re.compile(rf"^class (\w+)\([^)]*\b(?:{'|'.join(newest)})\b", re.M)
        found = {n: path for path, text in sources.items() for n in pattern.findall(text)}
        newest = list(found.keys() - family.keys())
        for name in newest:
            parts = found[name].relative_to(VLLM.parent).with_suffix("").parts
            family[name] = getattr(importlib.import_module(".".join(parts)), name)
    return family


def unclassified(described):
    return {f.name for f in dataclasses.fields(described)} - kinds.FIELDS - {*kinds.REFUSED_IF_SET}


def test_every_spec_and_each_of_its_fields_is_classified(sources):
    family = family_of(specs.KVCacheSpec, sources)
    assert {"MambaSpec", "MLAAttentionSpec"} < family.keys()
    assert not family.keys() - kinds.SPECS - kinds.REFUSED.keys() - ONLY_BASES
    for name in kinds.SPECS & family.keys():
        assert not unclassified(family[name]), name
        assert all(field.repr for field in dataclasses.fields(family[name])), "not in the key"


def test_every_manager_and_each_of_its_parameters_is_classified(sources):
    family = family_of(SingleTypeKVCacheManager, sources)
    del family["SingleTypeKVCacheManager"]
    assert {"MambaManager", "RSWAManager"} < family.keys()
    assert not family.keys() - kinds.MANAGERS - kinds.REFUSED.keys() - ONLY_BASES
    for name in kinds.MANAGERS & family.keys() if NEWEST else ():
        assert not unclassified(family[name].Params), name


def test_every_field_of_a_group_is_known():
    read = {"layer_names", "kv_cache_spec", "kv_cache_specs", "manager_config"}
    read |= {"host_resident", "enable_kv_transfer"}
    through_its_manager = {"block_size", "dcp_sharded"}
    # Keys cover a draft's lookahead whatever its group, and the one other role is HiSparse's.
    harmless = {"is_eagle_group", "role", "unprojected_specs"}
    group = specs.KVCacheGroup if NEWEST else specs.KVCacheGroupSpec
    assert not {f.name for f in dataclasses.fields(group)} - read - through_its_manager - harmless


def test_every_prefix_lm_is_known_by_its_architecture(sources):
    files = {path.stem for path, text in sources.items() if "= PrefillPrefixLMAttention(" in text}
    users = {name for name, (module, _) in registry._VLLM_MODELS.items() if module in files}
    assert len(files) == len(users) and users == kinds.PREFIX_LM_ARCHITECTURES


def test_no_default_hides_a_renamed_field():
    for path in Path(kvtier.vllm.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "getattr":
                assert len(node.args) == 2, f"{path}:{node.lineno}"


def test_a_prefix_lm_under_another_name_is_refused_by_its_layers(engine, monkeypatch):
    from vllm.model_executor.layers.attention import PrefillPrefixLMAttention
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    def with_real_layer(worker, configs, initialize=Worker.initialize_from_config):
        module = "vllm.model_executor.layers.attention.prefill_prefix_lm_attention"
        with (
            vllm.config.set_current_vllm_config(worker.config),
            mock.patch(f"{module}.get_attn_backend", return_value=CPUAttentionBackend),
        ):
            PrefillPrefixLMAttention(2, 64, 1.0, prefix="model.layers.0.attn")
        initialize(worker, configs)

    monkeypatch.setattr(Worker, "initialize_from_config", with_real_layer)
    with pytest.raises(UserError, match="depends on later tokens"):
        engine()


def test_an_unknown_spec_or_an_unknown_field_that_is_set_is_refused():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class MLAAttentionSpec(specs.MLAAttentionSpec):
        looks_ahead: bool = False

    class NovelSpec(specs.MLAAttentionSpec):
        pass

    shape = {"block_size": 16, "num_kv_heads": 1, "head_size": 4, "dtype": torch.uint8}
    kinds.check_spec(MLAAttentionSpec(**shape))
    for spec in (MLAAttentionSpec(looks_ahead=True, **shape), NovelSpec(**shape)):
        with pytest.raises(UserError, match=r"does not know vLLM's .*(looks_ahead|NovelSpec)"):
            kinds.check_spec(spec)


@pytest.mark.parametrize(
    ("mode", "hip", "hits"),
    [
        ("NVFP4", None, [0, 0, 512]),
        ("TURBOQUANT_K8V4", None, [0, 0, 512]),
        ("FP8_PER_TENSOR", "7.0", [0, 0, 512]),
        ("FP8_PER_TENSOR", None, [0, 512, 512]),
        ("NONE", "7.0", [0, 512, 512]),
    ],
)
def test_quantised_kv_is_keyed_by_the_gpu_where_that_decides_its_bytes(
    engine, monkeypatch, mode, hip, hits
):
    def layer():
        config = fake_model.layer_config("full", 64, torch.uint8)
        spec = dataclasses.replace(
            config.spec if NEWEST else config, kv_quant_mode=specs.KVQuantMode[mode]
        )
        return dataclasses.replace(config, spec=spec) if NEWEST else spec

    def start(capability):
        cuda = SimpleNamespace(get_device_capability=lambda device: capability)

        def on_gpu(device, layers, gpu_kind=tensors._gpu_kind):
            with mock.patch.multiple(torch, cuda=cuda, version=SimpleNamespace(hip=hip)):
                return gpu_kind(torch.device("cuda"), layers)

        with mock.patch.object(tensors, "_gpu_kind", on_gpu):
            return engine(lambda config: [layer])

    tokens = prompt(600)
    assert [start(gpu).ask(tokens).cached for gpu in ((10, 0), (12, 0), (10, 0))] == hits


HRM = {"architectures": ["HrmTextForCausalLM"], "prefix_lm": True}
MAMBA = {"architectures": ["Mamba2ForCausalLM"], "model_type": "mamba2", "hidden_size": 4096}


@pytest.mark.parametrize(
    ("config", "arguments", "variables", "message"),
    [
        (HRM, {}, {}, "depends on later tokens"),
        (MAMBA, {"enable_prefix_caching": False}, {}, "Add --enable-prefix-caching"),
        ({"param_sink_number": 128}, {}, {}, "sink tokens"),
        ({}, {}, {"VLLM_KV_CACHE_LAYOUT": "LHBNC"}, "unset VLLM_KV_CACHE_LAYOUT"),
        ({}, {"prefill_context_parallel_size": 2}, {}, "prefill context parallelism"),
    ],
)
def test_what_the_config_shows_is_refused_in_one_line_before_any_worker_starts(
    engine, tmp_path, monkeypatch, config, arguments, variables, message
):
    path = write_model(tmp_path / "model") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(registry, "_run_in_subprocess", lambda inspect: inspect())  # 10 s sooner
    monkeypatch.setattr(FakeExecutor, "_init_executor", lambda _: pytest.fail("a worker started"))
    with pytest.raises(UserError, match=message) as refusal:
        engine(model=path.parent, **arguments)
    assert "\n" not in refusal.value.code


def test_an_engine_without_the_connector_is_never_refused(plain_engine, monkeypatch):
    monkeypatch.setattr(kinds, "PREFIX_LM_ARCHITECTURES", {"LlamaForCausalLM"})
    assert plain_engine().ask(prompt(10)).tokens


@pytest.mark.parametrize(("role", "required"), [("kv_both", False), ("kv_producer", True)])
def test_only_a_prefiller_recomputes_output_that_a_preemption_overtook(engine, role, required):
    assert engine(role=role).scheduler.requires_kv_delivery is required
