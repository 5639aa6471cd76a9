"""Text models with adapters, against PEFT's own forward pass, which merges nothing."""

import copy
import json
import shutil

import attrs
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omnirun import ConfigError, Request
from omnirun.cli.main import main
from omnirun.config.compose import compose
from omnirun.config.schema import ModelConfig
from omnirun.models.families.llama import model as llama
from omnirun.models.loading import hub
from omnirun.models.loading.backend import Backend, LayerShard
from omnirun.models.loading.checkpoint import find_checkpoint
from omnirun.models.loading.fingerprints import content_digest, fingerprint
from omnirun.models.loading.lora import Adapter
from omnirun.models.registry import load_model
from tests.helpers.adapters import adapted_copy, save_adapter
from tests.helpers.support import SMOLLM2, arguments, copy_checkpoint, edit_json, load
from tests.helpers.sweep_points import replace_processes
from tests.helpers.tiny_talkers import byte_tokenizer, randomize

PROMPT = list(range(5, 200, 9))
TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True, "mlp_bias": True}
EXPERTS = {"family": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
BOTH_TABLES = ["embed_tokens", "lm_head"]
# The base's config, and the adapter's.
CASES = {
    "all linear": ({"shard_size": "40KB"}, {"target_modules": "all-linear"}),
    "rslora": ({"family": "qwen2"}, {"use_rslora": True}),
    "patterns": ({}, {"rank_pattern": {"v_proj": 2, "proj": 7}, "alpha_pattern": {r"^model\.layers\.1\..*q_proj": 20}}),
    "one layer": (EXPERTS, {"layers_to_transform": [1]}),
    "dora": (BIASED, {"use_dora": True, "target_modules": ["q_proj", "down_proj", *BOTH_TABLES]}),
    "all biases": (BIASED, {"bias": "all", "modules_to_save": ["o_proj"]}),
    "biases of its layers": (BIASED, {"bias": "lora_only"}),
    "lora_bias": (BIASED, {"lora_bias": True, "bias": "lora_only"}),
    "saved modules": ({}, {"modules_to_save": [*BOTH_TABLES, "norm", "mlp"]}),
    "gpt2": ({"family": "gpt2"}, {"target_modules": ["c_attn", "c_proj", "wte"]}),
    "gemma, tied": ({"family": "gemma3_text", "head_dim": 16}, {"target_modules": ["q_proj", "lm_head"]}),
    "pythia": ({"family": "gpt_neox"}, {"target_modules": "all-linear", "use_dora": True}),
    "tied, untouched": (TIED, {}),
    "tied, lora on the embeddings": (TIED, {"target_modules": ["embed_tokens"]}),
    "tied, lora on the head": (TIED, {"target_modules": ["lm_head"]}),
    "tied, lora on both": (TIED, {"target_modules": BOTH_TABLES}),
    "tied, saved embeddings": (TIED, {"modules_to_save": ["embed_tokens"]}),
    "tied, saved head": (TIED, {"modules_to_save": ["lm_head"], "target_modules": ["embed_tokens"]}),
    "kept tied, lora": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept tied, saved": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    **{init: ({}, {"init_lora_weights": init}) for init in ("gaussian", "orthogonal", "mica", "nora")},
}


def run(engine):
    [result] = engine.generate([Request(token_ids=PROMPT, max_tokens=8, ignore_eos=True, export=["hidden"])])
    return result


@torch.no_grad()
def assert_matches(engine, reference):
    result = run(engine)
    output = reference(input_ids=torch.tensor([PROMPT + result.token_ids[:-1]]), output_hidden_states=True)
    assert result.token_ids == output.logits[0, len(PROMPT) - 1 :].argmax(1).tolist()
    torch.testing.assert_close(result.tensors["hidden"], output.hidden_states[-1][0], atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def base(make_text_model):
    """A tied Llama that knows its folder, as one does that a fine-tuner has loaded."""
    _, folder = make_text_model(**TIED)
    return transformers.AutoModelForCausalLM.from_pretrained(folder), folder


@pytest.fixture
def adapter(tmp_path):
    return tmp_path / "adapter"


@pytest.fixture
def reference(base, adapter):
    return adapted_copy(base[0], adapter, target_modules=["q_proj", "v_proj", "lm_head"])


@pytest.mark.parametrize("case", CASES)
def test_it_equals_peft(make_text_model, adapter, case):
    changes, options = CASES[case]
    model, folder = make_text_model(**changes)
    reference = save_adapter(model, adapter, **options)
    assert_matches(load("ar", folder, f"model.adapter={adapter}"), reference)


def test_a_bfloat16_base_keeps_a_small_update(base, adapter, tmp_path):
    model = copy.deepcopy(base[0]).bfloat16()
    model.save_pretrained(tmp_path / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    reference = save_adapter(model, adapter, lora_alpha=0.05)
    assert_matches(load("ar", adapter, mode="kernels"), reference)


@pytest.mark.parametrize("family", ["llama", "olmo2"])
def test_a_table_that_was_edited_in_place_reaches_the_tied_head(make_text_model, adapter, family):
    base = transformers.AutoModelForCausalLM.from_pretrained(make_text_model(family, **TIED)[1])
    model = copy.deepcopy(base)
    model.model.embed_tokens.weight.data = model.model.embed_tokens.weight.data.flip(0)
    save_adapter(model, adapter, target_modules=["embed_tokens"])
    assert_matches(load("ar", adapter), peft.PeftModel.from_pretrained(base, adapter))


def test_an_adapter_may_have_the_names_that_the_base_is_stored_under(make_text_model, adapter):
    """Pythia's head is stored as embed_out, and transformers 5 calls it lm_head."""
    model, folder = make_text_model("gpt_neox")
    [head] = (name for name, module in model.named_children() if module is model.get_output_embeddings())
    reference = save_adapter(model, adapter, target_modules=[head])
    for path in folder / "model.safetensors", adapter / "adapter_model.safetensors":
        save_file({name.replace("lm_head", "embed_out"): x.clone() for name, x in load_file(path).items()}, path)
    assert_matches(load("ar", folder, f"model.adapter={adapter}"), reference)


def test_an_adapter_of_the_headless_model(base, adapter):
    model = copy.deepcopy(base[0])
    save_adapter(model.model, adapter, target_modules=["q_proj", "embed_tokens"], alpha_pattern={"^layers.0.*": 1})
    assert_matches(load("ar", base[1], f"model.adapter={adapter}"), model)


@pytest.mark.parametrize("targets", [["c_attn", "c_proj", "wte"], ["attn.c_proj", "lm_head"]])
@pytest.mark.parametrize("use_dora", [False, True])
@torch.no_grad()
def test_the_merger_fits_gpt2s_transposed_matrices(adapter, targets, use_dora):
    config = transformers.GPT2Config(vocab_size=300, n_embd=32, n_layer=2, n_head=2, n_positions=64)
    torch.manual_seed(0)
    model = randomize(transformers.GPT2LMHeadModel(config))
    reference = adapted_copy(model, adapter, target_modules=targets, use_dora=use_dora)
    tensors = model.state_dict()
    merge = Adapter("adapter", adapter).merger({name: tuple(tensor.shape) for name, tensor in tensors.items()})
    merged = {name: merge(name, tensor) for name, tensor in tensors.items()}
    assert merged["transformer.wpe.weight"] is tensors["transformer.wpe.weight"]

    ids = torch.tensor([PROMPT])
    logits = torch.func.functional_call(model, merged, ids, tie_weights=False).logits
    torch.testing.assert_close(logits, reference(input_ids=ids).logits, atol=1e-4, rtol=0)


def test_its_folder_is_a_model_even_with_a_copy_of_the_config(base, adapter, reference):
    assert_matches(load("ar", adapter), reference)
    shutil.copy(base[1] / "config.json", adapter)
    assert_matches(load("ar", adapter), reference)


def test_a_folder_that_holds_a_model_too_is_its_own_base(make_text_model, adapter, reference):
    _, other = make_text_model(rms_norm_eps=0.1, **TIED)
    shutil.copytree(other, adapter, dirs_exist_ok=True)
    assert_matches(load("ar", adapter), transformers.AutoModelForCausalLM.from_pretrained(adapter))


def test_hub_ids_and_their_revisions(base, adapter, reference, monkeypatch):
    asked = set()
    folders = {"me/lora": adapter, "makers/base": base[1], SMOLLM2: base[1]}

    def download(name, revision, **_):
        asked.add((name, revision))
        return folders[name]

    monkeypatch.setattr(hub, "download", download)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path="makers/base", revision="v1")
    assert_matches(load("ar", "me/lora", "model.revision=v2"), reference)
    assert asked == {("me/lora", "v2"), ("makers/base", "v1")}

    asked.clear()
    preset = compose(["+runner=ar", "model=smollm2_135m", "model.adapter=me/lora"])["model"]
    assert find_checkpoint(ModelConfig(**preset), with_weights=True).adapter.folder == adapter
    assert asked == {("me/lora", None), (SMOLLM2, preset["dims"]["revision"])}


def test_a_sweep_takes_any_folders_name_and_null(monkeypatch, tmp_path):
    trees = replace_processes(monkeypatch, lambda _: 3)
    main(["-m", "+runner=ar", "model.adapter=null,run (2)/step=5", f"output={tmp_path}"])
    assert [tree["model"]["adapter"] for tree in trees] == [None, "run (2)/step=5"]


def test_files_beside_the_adapter_win(base, adapter, reference, tmp_path):
    content = "{{ messages[0].content }}"
    folder = copy_checkpoint(base[1], tmp_path / "base")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "ba" + content
    tokenizer.save_pretrained(folder)

    def lengths():
        engine = load("ar", folder, f"model.adapter={adapter}")
        [result] = engine.generate([Request(text="Hi", ignore_eos=True, export=["hidden"], export_positions="prompt")])
        assert result.error is None
        return len(result.tensors["hidden"]), len(result.token_ids)

    edit_json(folder / "generation_config.json", max_new_tokens=2)
    assert lengths() == (4, 2)
    (adapter / "generation_config.json").write_text('{"max_new_tokens": 3}')
    (adapter / "chat_template.jinja").write_text("<think>" + content)
    assert lengths() == (9, 3)
    byte_tokenizer(added=["<think>"]).save_pretrained(adapter)
    assert lengths() == (3, 3)
    (adapter / "chat_template.jinja").unlink()
    assert lengths() == (4, 3)
    edit_json(adapter / "tokenizer_config.json", chat_template="<think>!!" + content)  # as transformers 4 saved it
    assert lengths() == (5, 3)


@pytest.mark.parametrize("recipe", ["null", "int8"])
def test_packed_weights_are_cached_for_each_adapter(make_text_model, adapter, tmp_path, recipe):
    model, folder = make_text_model(hidden_size=128, intermediate_size=128)
    settings = f"model.quantize={recipe}"
    run(load("ar", folder, settings, mode="kernels"))
    for seed in 0, 1:
        adapted_copy(model, adapter, seed=seed).merge_and_unload().save_pretrained(tmp_path / f"merged{seed}")
        ours = run(load("ar", folder, f"model.adapter={adapter}", settings, mode="kernels"))
        expected = run(load("ar", tmp_path / f"merged{seed}", settings, mode="kernels"))
        assert ours.token_ids == expected.token_ids
        torch.testing.assert_close(ours.tensors, expected.tensors, atol=1e-4, rtol=0)


def test_fingerprint_and_digest_follow_the_adapter(base, adapter, reference, tmp_path):
    def identity(**keys):
        config = ModelConfig(**{"path": str(base[1]), **keys})
        return fingerprint(config), content_digest(config)

    seen = [identity(), identity(adapter=str(adapter))]
    assert identity(path=str(adapter)) == seen[1]
    assert identity(adapter=str(shutil.copytree(adapter, tmp_path / "copy"))) == seen[1]
    adapted_copy(base[0], adapter, seed=1)
    seen.append(identity(adapter=str(adapter)))
    edit_json(adapter / "adapter_config.json", lora_alpha=1)
    seen.append(identity(adapter=str(adapter)))
    assert [len(set(values)) for values in zip(*seen, strict=True)] == [4, 4]


def test_a_rank_merges_its_own_layers(base, adapter, reference):
    cpu, meta = (Backend(device=torch.device(name), dtype=torch.float32) for name in ("cpu", "meta"))
    rank = Backend(device=meta.device, dtype=meta.dtype, shard=LayerShard(lambda _: range(1, 2), cpu))
    [layer] = load_model(ModelConfig(path=str(adapter)), rank, has_mtp_head=False).backbone.modules
    attention = reference.merge_and_unload().model.layers[1].self_attn
    expected = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
    torch.testing.assert_close(layer.qkv.weight, expected)


def load_as_llama(context):
    return llama.load(context)


def load_from_the_folder(context):
    return llama.load(attrs.evolve(context, checkpoint=attrs.evolve(context.checkpoint, adapter=None)))


def load_only_the_table(context):
    weights = context.checkpoint.weights()
    weights.take("model.embed_tokens.weight", (300, 48))
    weights.finish(unused=["model.*"])


def test_a_users_loader(adapter, reference):
    assert_matches(load("ar", adapter, f"model.loader._target_={__name__}.load_as_llama"), reference)
    with pytest.raises(ConfigError, match="left the adapter out"):
        load("ar", adapter, f"model.loader._target_={__name__}.load_from_the_folder")
    with pytest.raises(ConfigError, match=r"unties lm_head\.weight"):
        load("ar", adapter, f"model.loader._target_={__name__}.load_only_the_table")


@pytest.mark.parametrize("as_path", [False, True])
@pytest.mark.parametrize("victim", ["adapter_model", "model"])
def test_a_job_replaces_neither_the_adapter_nor_its_base(base, adapter, reference, tmp_path, capsys, as_path, victim):
    folder = copy_checkpoint(base[1], tmp_path / "base")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    output = adapter if victim == "adapter_model" else folder
    before = (output / f"{victim}.safetensors").read_bytes()
    model = (adapter,) if as_path else (folder, f"model.adapter={adapter}")
    job = "request.token_ids=[5]", f"request.id={victim}", "request.export=[hidden]", f"output={output}"
    assert main(["+runner=ar", *arguments("ar", *model, mode="pytorch"), *job, "overwrite=true"]) != 0
    assert f"{victim}.safetensors" in capsys.readouterr().err
    assert (output / f"{victim}.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, 'peft_type "IA3"'),
        ({"alora_invocation_tokens": [5]}, "aLoRA"),
        ({"layer_replication": [[0, 2], [0, 2]]}, "sets layer_replication"),
        ({"trainable_token_indices": [5]}, "sets trainable_token_indices"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa_niter_4, which changes the base"),
        ({"r": 8}, "gives it rank 8"),
        ({"r": 0}, r"not a valid LoRA config.*\$\.r"),
        ({"rank_pattern": {"(": 2}}, "not a valid LoRA config"),
        ({"use_dora": True}, "does not agree with use_dora"),
        ({"base_model_name_or_path": None}, "no base_model_name_or_path"),
        ({"base_model_name_or_path": "/gone/base"}, "needs its base, but '/gone/base' is not a folder. Give the base"),
    ],
)
def test_a_config_is_refused_for_its_cause(adapter, reference, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(ConfigError, match=message):
        load("ar", adapter)


Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model.model.score.weight": (2, 48)}, r"changes score\.weight, which the model lacks"),
        ({f"{Q_PROJ}.lora_E": (4, 1)}, r"q_proj\.lora_E, which the model lacks"),
        ({f"{Q_PROJ}.lora_B.weight": None}, "q_proj lacks its lora_A or its lora_B"),
        ({f"{Q_PROJ}.lora_A.weight": (4, 64)}, r"q_proj\.weight as \[48, 64\], and the model as \[48, 48\]"),
        ({"base_model.model.model.embed_tokens.weight": (302, 48)}, "resized vocabulary"),
    ],
)
def test_a_tensor_is_refused_for_its_cause(adapter, reference, changes, message):
    path = adapter / "adapter_model.safetensors"
    tensors = load_file(path) | {name: shape and torch.ones(shape) for name, shape in changes.items()}
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, path)
    with pytest.raises(ConfigError, match=message):
        load("ar", adapter)


def test_a_lora_of_fused_experts_is_refused(make_text_model, adapter):
    model, folder = make_text_model(**EXPERTS)
    save_adapter(model, adapter, target_parameters=["experts.down_proj"])
    with pytest.raises(ConfigError, match="sets target_parameters"):
        load("ar", folder, f"model.adapter={adapter}")


def test_wrong_folders_and_files_are_explained(base, adapter, reference, tmp_path):
    def refusal(*settings):
        with pytest.raises(ConfigError) as caught:
            load("ar", *settings)
        return str(caught.value)

    assert "model.adapter 'gone' is not a folder" in refusal(base[1], "model.adapter=gone")
    assert "has no adapter_config.json" in refusal(base[1], f"model.adapter={base[1]}")
    assert "Only one can be merged" in refusal(adapter, f"model.adapter={adapter}")
    weights = adapter / "adapter_model.safetensors"
    save_file({}, weights)
    assert "holds no tensors" in refusal(adapter)
    weights.write_bytes(b"short")
    assert "truncated or damaged" in refusal(adapter)
    weights.rename(adapter / "adapter_model.bin")
    assert "adapter_model.bin, which is not read" in refusal(adapter)
    config = adapter / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": str(adapter)}))
    assert "holds an adapter too" in refusal(adapter)
