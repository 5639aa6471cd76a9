"""A transformers decoder skips its own loop over the layers only where that changes nothing."""

import copy

import pytest
import torch
import transformers

from omnirun import Request
from omnirun.models.families.generic import backbone
from tests.helpers.hybrids import make_hybrid
from tests.helpers.support import build, in_mode, load
from tests.helpers.text_reference import greedy_reference

OLMO2 = transformers.models.olmo2.modeling_olmo2


def assert_like_transformers(engine, model, prompt_length=9, count=4):
    prompt = torch.randint(3, 300, (prompt_length,), generator=torch.Generator().manual_seed(0)).tolist()
    tokens, states, _ = greedy_reference(model, prompt, count)
    [result] = engine.generate([Request(token_ids=prompt, max_tokens=count, temperature=0, export=["hidden.*"])])
    assert result.token_ids == tokens
    torch.testing.assert_close(result.tensors, {f"hidden.{n}": x for n, x in enumerate(states)}, atol=1e-4, rtol=0)
    return prompt, states


def runs_as_chain(engine, monkeypatch):
    loops = []
    run_rows = backbone.run_rows
    monkeypatch.setattr(backbone, "run_rows", lambda *arguments: loops.append(1) or run_rows(*arguments))
    [result] = engine.generate([Request(token_ids=[5, 6], max_tokens=1)])
    assert result.error is None
    return not loops


@pytest.mark.parametrize("mode", ["kernels", in_mode("compiled", slow=True)])
def test_several_stacks_at_positions_that_outgrow_the_tables(make_text_model, monkeypatch, mode):
    kinds = ["sliding_attention", "full_attention"] * 4
    sizes = {"num_hidden_layers": 8, "layer_types": kinds, "sliding_window": 9, "max_position_embeddings": 1024}
    model, folder = make_text_model("gemma3_text", head_dim=16, eos_token_id=None, **sizes)
    assembly = build("ar", folder, "cache.prefix=false", mode=mode)
    engine = assembly.engine
    assert_like_transformers(engine, model, prompt_length=253, count=6)
    prompt, states = assert_like_transformers(engine, model, prompt_length=790)
    for depth in 0, 3, 4, 5:
        [result] = engine.generate([Request(token_ids=prompt, max_tokens=0, export=[f"hidden.{depth}"])])
        torch.testing.assert_close(result.tensors[f"hidden.{depth}"], states[depth][:790], atol=1e-4, rtol=0)
    assert runs_as_chain(engine, monkeypatch)
    assert not assembly.counts()["recompiles"]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "expected"), [("qwen3_5_text", True), ("lfm2", True), ("mamba2", True), ("zamba2", False)]
)
def test_which_hybrids_are_chains(make_text_model, monkeypatch, family, expected, dtype):
    _, folder = make_hybrid(make_text_model, family)
    assert runs_as_chain(load("ar", folder, f"model.dtype={dtype}", mode="kernels"), monkeypatch) == expected


def looping(change):
    """A forward for OLMo 2's decoder, which does one thing that a chain does not."""

    def forward(self, input_ids=None, inputs_embeds=None, position_ids=None, attention_mask=None, **_):
        x = embeddings = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if position_ids is None:
            position_ids = torch.arange(x.shape[1])[None]
        mask = OLMO2.create_causal_mask(self.config, x, attention_mask, past_key_values=None, position_ids=position_ids)
        cos, sin = self.rotary_emb(x, position_ids)
        if change == "looks_positions_up":
            cos = self.rotary_emb(x, torch.arange(self.config.max_position_embeddings)[None])[0][0, position_ids]
        if change == "rotates_by_content":
            cos = cos * (1 + 9 * x[..., :1]).cos()
        if change == "scales_embeddings":
            x = 2 * x
        for layer in self.layers:
            x = layer(x, attention_mask=mask, position_embeddings=(cos, sin))
            if change == "adds_between_layers":
                x += embeddings
        x = self.norm(x)
        return transformers.modeling_outputs.BaseModelOutputWithPast(-x if change == "negates_output" else x)

    return forward


@pytest.mark.parametrize(
    "change", [None, "rotates_by_content", "scales_embeddings", "adds_between_layers", "negates_output"]
)
@torch.no_grad()
def test_a_decoder_that_does_more_keeps_its_own_loop(make_text_model, monkeypatch, change):
    model, folder = make_text_model("olmo2")
    monkeypatch.setattr(OLMO2.Olmo2Model, "forward", looping(change))
    engine = load("ar", folder, mode="kernels")
    prompt = list(range(5, 25))
    [result] = engine.generate([Request(token_ids=prompt, max_tokens=0, export=["logits"])])
    torch.testing.assert_close(result.tensors["logits"], model(torch.tensor([prompt])).logits[0], atol=1e-4, rtol=0)
    assert runs_as_chain(engine, monkeypatch) == (change is None)


def test_a_chain_is_asked_for_no_position_beyond_its_last(make_text_model, monkeypatch):
    model, folder = make_text_model("olmo2", max_position_embeddings=300, eos_token_id=None)
    prompt = list(range(3, 300))
    tokens, _, _ = greedy_reference(model, prompt, 3)
    monkeypatch.setattr(OLMO2.Olmo2Model, "forward", looping("looks_positions_up"))
    engine = load("ar", folder, mode="kernels")
    assert engine.generate([Request(token_ids=prompt, max_tokens=3, temperature=0)])[0].token_ids == tokens
    assert runs_as_chain(engine, monkeypatch)


@torch.no_grad()
def test_a_weight_between_the_layers_counts_even_if_it_was_zero_at_load(make_text_model, tmp_path):
    model, _ = make_text_model("gpt2")
    blank = copy.deepcopy(model)
    blank.transformer.wpe.weight.zero_()
    blank.save_pretrained(tmp_path)
    engine = load("ar", tmp_path, mode="kernels")
    engine.update_weights(model.state_dict())
    assert_like_transformers(engine, model)
